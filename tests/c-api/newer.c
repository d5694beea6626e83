// Preloaded, it makes ONNX Runtime look like a release with entries that pillion cannot know.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <string.h>

static const OrtApi *real;
static void (*table[1000])(void);
static OrtApiBase base;

// It has arguments in both kinds of register, and on the stack.
static OrtStatus *set_factor(OrtSessionOptions *options, double scale, int a, int b, int c, int d,
                             int e, int f, int g) {
    static float factor;
    factor = scale * (a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g);
    OrtMemoryInfo *cpu;
    OrtValue *value;
    OrtStatus *status = real->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &cpu);
    if (status) return status;
    status = real->CreateTensorWithDataAsOrtValue(cpu, &factor, sizeof factor, NULL, 0,
                                                  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value);
    return status ? status : real->AddInitializer(options, "factor", value);
}

static OrtStatus *print_inputs(const OrtSession *session) {
    size_t count = 0;
    OrtStatus *status = real->SessionGetInputCount(session, &count);
    printf("%zu inputs\n", count);
    return status;
}

static const OrtApi *get_api(uint32_t version) {
    return version <= ORT_API_VERSION ? (const OrtApi *)table : NULL;
}

const OrtApiBase *OrtGetApiBase(void) {
    const OrtApiBase *(*next)(void) = dlsym(RTLD_NEXT, "OrtGetApiBase");
    base = (OrtApiBase){get_api, next()->GetVersionString};
    real = next()->GetApi(ORT_API_VERSION);
    memcpy(table, real, sizeof *real);
    table[900] = (void (*)(void))set_factor;
    table[901] = (void (*)(void))print_inputs;
    return &base;
}
