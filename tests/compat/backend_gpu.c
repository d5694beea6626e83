/* Preloaded into a Triton that has no GPU, this hands a backend its buffers as one with GPUs would.
 *
 * Each input lies on the GPU in two buffers. An output lies on GPU 1 if its name is "mixed", and
 * otherwise on GPU 0, and is fetched when its response is sent. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { MEMORY_CPU = 0, MEMORY_GPU = 2, TO_DEVICE = 1, TO_HOST = 2, MOST_OUTPUTS = 8 };

int hipSetDevice(int device);
int hipMalloc(void **pointer, size_t size);
int hipMemcpy(void *to, const void *from, size_t size, int kind);
int hipDeviceSynchronize(void);

#define TRITONS(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static __thread struct {
    void *host, *device;
    size_t size;
    int gpu;
} outputs[MOST_OUTPUTS];
static __thread int output_count;

static int gpu_of(const char *output) { return strcmp(output, "mixed") == 0; }

static void *allocate(int gpu, size_t size) {
    void *pointer;
    assert(hipSetDevice(gpu) == 0 && hipMalloc(&pointer, size) == 0);
    return pointer;
}

void *TRITONBACKEND_InputProperties(void *input, const char **name, int *type,
                                    const int64_t **shape, uint32_t *rank, uint64_t *size,
                                    uint32_t *count) {
    void *error = TRITONS(TRITONBACKEND_InputProperties)(input, name, type, shape, rank, size, count);
    *count *= 2;
    return error;
}

void *TRITONBACKEND_InputBuffer(void *input, uint32_t index, const void **buffer, uint64_t *size,
                                int *kind, int64_t *id) {
    assert(!TRITONS(TRITONBACKEND_InputBuffer)(input, index / 2, buffer, size, kind, id));
    /* The cut falls inside an element. */
    const char *host = (const char *)*buffer + (index % 2 ? 3 : 0);
    *size = index % 2 ? *size - 3 : 3;
    void *device = allocate(0, *size);
    assert(hipMemcpy(device, host, *size, TO_DEVICE) == 0 && hipDeviceSynchronize() == 0);
    *buffer = device, *kind = MEMORY_GPU, *id = 0;
    return NULL;
}

/* It promises GPU 0 even for the output on GPU 1, as Triton is allowed to. */
void *TRITONBACKEND_RequestOutputBufferProperties(void *request, const char *name, size_t *size,
                                                  int *kind, int64_t *id) {
    (void)request, (void)name, (void)size;
    *kind = MEMORY_GPU, *id = 0;
    return NULL;
}

void *TRITONBACKEND_ResponseOutput(void *response, void **output, const char *name, int type,
                                   const int64_t *shape, uint32_t rank) {
    assert(output_count < MOST_OUTPUTS);
    outputs[output_count].gpu = gpu_of(name);
    return TRITONS(TRITONBACKEND_ResponseOutput)(response, output, name, type, shape, rank);
}

void *TRITONBACKEND_OutputBuffer(void *output, void **buffer, uint64_t size, int *kind,
                                 int64_t *id) {
    __typeof__(&outputs[0]) kept = &outputs[output_count++];
    *kind = MEMORY_CPU, *id = 0;
    assert(!TRITONS(TRITONBACKEND_OutputBuffer)(output, &kept->host, size, kind, id));
    kept->size = size;
    *buffer = kept->device = allocate(kept->gpu, size), *kind = MEMORY_GPU, *id = kept->gpu;
    return NULL;
}

void *TRITONBACKEND_ResponseSend(void *response, uint32_t flags, void *error) {
    while (output_count > 0) {
        __typeof__(&outputs[0]) kept = &outputs[--output_count];
        assert(hipSetDevice(kept->gpu) == 0);
        assert(hipMemcpy(kept->host, kept->device, kept->size, TO_HOST) == 0);
    }
    return TRITONS(TRITONBACKEND_ResponseSend)(response, flags, error);
}
