// A provider whose inputs and outputs lie on a GPU. Usage: gpu_provider DEVICE DRIVER_LIBRARY
#include "serving.h"

#include <dlfcn.h>

static const char *device;
static void *driver;

static void *find(const char *name) {
    void *function = dlsym(driver, name);
    CHECK(function);
    return function;
}

// Stands for a kernel.
static void copy_on_device(void *to, const void *from, size_t size) {
    if (device[0] == 'h') {
        int (*copy)(void *, const void *, size_t, int), device_to_device = 3;
        *(void **)&copy = find("hipMemcpy");
        CHECK(copy(to, from, size, device_to_device) == 0);
        return;
    }
    int (*retain)(void **, int), (*enter)(void *), (*copy)(void *, const void *, size_t, void *);
    void *context;
    *(void **)&retain = find("cuDevicePrimaryCtxRetain");
    *(void **)&enter = find("cuCtxSetCurrent");
    *(void **)&copy = find("cuMemcpyAsync");
    CHECK(retain(&context, 0) == 0 && enter(context) == 0 && copy(to, from, size, NULL) == 0);
}

static pillion_status swaps_halves(void *user, pillion_batch *batch) {
    const void *x;
    void *y;
    bool is_on_device;
    const size_t half = 2 * sizeof(float);
    (void)user;
    OK(pillion_batch_describe(batch, "x", NULL, NULL, NULL, &is_on_device));
    CHECK(is_on_device);
    OK(pillion_batch_data(batch, "x", PILLION_FLOAT32, &x, NULL));
    OK(pillion_batch_output_on_device(batch, "y", PILLION_FLOAT32, SHAPE(1, 4), &y));
    copy_on_device(y, (const char *)x + half, half);
    copy_on_device((char *)y + half, x, half);
    return PILLION_OK;
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && (driver = dlopen(argv[2], RTLD_NOW)));
    device = argv[1];
    Server server = {.batch = swaps_halves};
    pillion_offer *offer = new_offer(NULL);
    OK(pillion_offer_device(offer, device));
    start(&server, "swaps", offer);

    pillion_client *client = new_client();
    pillion_request *request = request_to(client, "swaps");
    for (float first = 1; first < 4; first++) {
        pillion_result *result;
        const void *y;
        set_row(request, first);
        OK(pillion_request_infer(request, &result));
        OK(pillion_result_data(result, "y", PILLION_FLOAT32, &y, NULL));
        CHECK(!memcmp(y, (float[]){first + 2, first + 3, first, first + 1}, 4 * sizeof(float)));
        pillion_result_free(result);
    }
    stop(&server);
    pillion_request_free(request);
    pillion_client_free(client);
    return 0;
}
