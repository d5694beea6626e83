// Memory on a GPU. Usage: gpu DEVICE ALLOCATION_SIZE [HIP_LIBRARY] < ALLOCATION
#include "check.h"

#include <dlfcn.h>
#include <dlpack/dlpack.h>

enum { SIZE = 4096, OFFSET = 512 };

static const float ROW[] = {1, 2, 3, 4};
static const char *device;
static pillion_client *client;
static pillion_request *request;

// It frees the tensor.
static void doubles_from(pillion_tensor *x) {
    OK(pillion_request_input(request, "x", x));
    pillion_tensor_free(x);
    call_double(request, 1);
}

// It frees the region.
static pillion_tensor *row_in(pillion_region *region, size_t offset) {
    pillion_tensor *row;
    OK(pillion_region_tensor(region, offset, PILLION_FLOAT32, SHAPE(1, 4), &row));
    pillion_region_free(region);
    return row;
}

static void memory_from_the_daemon(void) {
    pillion_region *region;
    pillion_tensor *x, *y;
    pillion_result *result;
    DLManagedTensorVersioned *managed;
    const char *where;
    float answer[4];
    OK(pillion_region_new(client, device, SIZE, &region));
    OK(pillion_region_write(region, 0, ROW, sizeof ROW));
    REFUSED("", pillion_region_write(region, SIZE - 1, ROW, sizeof ROW));
    REFUSED("", pillion_region_read(region, SIZE - 1, answer, sizeof answer));
    OK(pillion_region_tensor(region, 0, PILLION_FLOAT32, SHAPE(1, 4), &x));
    OK(pillion_region_tensor(region, OFFSET, PILLION_FLOAT32, SHAPE(1, 4), &y));
    OK(pillion_tensor_describe(y, NULL, NULL, NULL, &where));
    CHECK(!strcmp(where, device));

    OK(pillion_tensor_to_dlpack(x, &managed));
    CHECK(managed->dl_tensor.device.device_type == (device[0] == 'h' ? kDLROCM : kDLCUDA));
    pillion_tensor_free(x);
    OK(pillion_tensor_from_dlpack(client, managed, &x));
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_output(request, "y", y));
    OK(pillion_request_after_stream(request, device, NULL));
    OK(pillion_request_infer(request, &result));
    CHECK(stat_of(result, PILLION_STAT_DEVICE) >= 0);
    REFUSED("on a GPU", pillion_result_data(result, "y", PILLION_FLOAT32, NULL, NULL));
    OK(pillion_region_read(region, OFFSET, answer, sizeof answer));
    CHECK(answer[0] == 2 && answer[3] == 8);

    OK(pillion_request_after_stream(request, NULL, NULL));
    OK(pillion_request_output(request, "y", NULL));
    doubles_from(x);
    pillion_result_free(result);
    pillion_tensor_free(y);
    pillion_region_free(region);
}

static void an_output_with_no_place(void) {
    pillion_result *result;
    pillion_tensor *y;
    const char *where;
    const float half[] = {0.5, 1, 1.5, 2};
    OK(pillion_request_input_data(request, "x", PILLION_FLOAT32, SHAPE(1, 4), half, sizeof half));
    OK(pillion_request_output_on(request, "y", device));
    OK(pillion_request_infer(request, &result));
    OK(pillion_result_tensor(result, "y", &y));
    pillion_result_free(result);
    OK(pillion_tensor_describe(y, NULL, NULL, NULL, &where));
    CHECK(!strcmp(where, device));
    OK(pillion_request_output(request, "y", NULL));
    doubles_from(y);
}

static void memory_from_hip(void *hip) {
    int (*allocate)(void **, size_t), (*copy)(void *, const void *, size_t, int);
    int (*get_handle)(void *, void *);
    *(void **)&allocate = dlsym(hip, "hipMalloc");
    *(void **)&copy = dlsym(hip, "hipMemcpy");
    *(void **)&get_handle = dlsym(hip, "hipIpcGetMemHandle");
    const int host_to_device = 1;
    void *start;
    char handle[64];
    pillion_region *region;
    pillion_tensor *x;
    CHECK(allocate(&start, SIZE) == 0 && get_handle(handle, start) == 0);
    void *row = (char *)start + OFFSET;
    CHECK(copy(row, ROW, sizeof ROW, host_to_device) == 0);

    OK(pillion_region_from_pointer(client, device, row, sizeof ROW, &region));
    doubles_from(row_in(region, 0));
    OK(pillion_region_from_ipc_handle(client, device, handle, OFFSET / 2, OFFSET, &region));
    doubles_from(row_in(region, OFFSET / 2));

    int64_t shape[] = {1, 4}, gaps[] = {8, 2};
    static DLManagedTensorVersioned managed = {.version = {1, 0}};
    managed.dl_tensor = (DLTensor){start, {kDLROCM, 0}, 2, {kDLFloat, 32, 1}, shape, gaps, OFFSET};
    REFUSED("dense", pillion_tensor_from_dlpack(client, &managed, &x));
    managed.dl_tensor.strides = NULL;
    OK(pillion_tensor_from_dlpack(client, &managed, &x));
    doubles_from(x);
}

// Stdin is an allocation's descriptor, with ROW at OFFSET.
static void memory_by_descriptor(size_t allocation_size) {
    pillion_region *region;
    OK(pillion_region_from_device_fd(client, device, 0, allocation_size, OFFSET, sizeof ROW,
                                     &region));
    doubles_from(row_in(region, 0));
}

int main(int argc, char **argv) {
    CHECK(argc >= 3);
    device = argv[1];
    client = new_client();
    request = new_request(client, "double.onnx",
                          "max_batch = 1\nfallback = false\npad = { axis = 1, buckets = [4] }");
    memory_from_the_daemon();
    an_output_with_no_place();
    memory_by_descriptor(strtoull(argv[2], NULL, 10));
    if (argc > 3) memory_from_hip(dlopen(argv[3], RTLD_NOW));
    pillion_request_free(request);
    pillion_client_free(client);
    return 0;
}
