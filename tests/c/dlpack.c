// Host tensors by DLPack, against its real header.
#include "check.h"

#include <dlpack/dlpack.h>

static int deletions;

static void count_deletion(DLManagedTensorVersioned *managed) {
    (void)managed;
    deletions++;
}

static DLManagedTensorVersioned row_at(float *data, int64_t *strides) {
    static int64_t shape[] = {1, 4};
    DLTensor tensor = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0};
    return (DLManagedTensorVersioned){{1, 0}, NULL, count_deletion, 0, tensor};
}

static void private_memory_is_copied_at_each_call(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    pillion_tensor *x;
    pillion_prepared *call;
    float values[] = {9, 0, 0, 0, 0, 0, 0, 0};
    DLManagedTensorVersioned dense = row_at(values, NULL);
    dense.dl_tensor.byte_offset = sizeof(float);
    OK(pillion_tensor_from_dlpack(client, &dense, &x));
    OK(pillion_request_input(request, "x", x));
    REFUSED("this client shares", pillion_request_output(request, "y", x));
    REFUSED("a prepared call", pillion_request_prepare(request, &call));
    pillion_tensor_free(x);
    for (int at = 0; at < 4; at++) values[1 + at] = 5 + at;
    CHECK(call_double(request, 5) > 0 && deletions == 0);

    DLManagedTensorVersioned backwards = row_at(values + 6, (int64_t[]){0, -2});
    OK(pillion_tensor_from_dlpack(client, &backwards, &x));
    OK(pillion_request_input(request, "x", x));
    CHECK(deletions == 1);
    for (int at = 0; at < 4; at++) values[6 - 2 * at] = at;
    call_double(request, 0);
    REFUSED("dense", pillion_tensor_data(x, NULL, NULL));
    pillion_tensor_free(x);
    pillion_request_free(request);
    CHECK(deletions == 2);
}

static void shared_memory_goes_out_and_comes_back(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    pillion_tensor *x = new_row(client, 3), *y = new_row(client, 0);
    DLManagedTensorVersioned *managed;
    OK(pillion_tensor_to_dlpack(x, &managed));
    DLTensor *seen = &managed->dl_tensor;
    CHECK(managed->version.major == 1 && seen->data == floats(x) &&
          seen->device.device_type == kDLCPU);
    CHECK(seen->dtype.code == kDLFloat && seen->dtype.bits == 32);
    CHECK(seen->ndim == 2 && seen->shape[1] == 4 && seen->strides[0] == 4);
    pillion_tensor_free(x);

    managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    OK(pillion_tensor_from_dlpack(client, managed, &x));
    REFUSED("read-only", pillion_request_output(request, "y", x));
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_output(request, "y", y));
    CHECK(call_double(request, 3) == 0);
    OK(pillion_tensor_to_dlpack(x, &managed));
    CHECK(managed->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
    pillion_tensor_free(x);
    pillion_tensor_free(y);
    pillion_request_free(request);
    CHECK(((float *)managed->dl_tensor.data)[0] == 3);
    managed->deleter(managed);
}

static void a_refused_tensor_stays_its_callers(pillion_client *client) {
    pillion_tensor *x;
    float values[4];
    DLManagedTensorVersioned good = row_at(values, NULL), bad;
    deletions = 0;
    REFUSED("`out` is NULL", pillion_tensor_from_dlpack(client, &good, NULL));
    bad = good, bad.version.major = 2;
    REFUSED("DLPack 1.x", pillion_tensor_from_dlpack(client, &bad, &x));
    bad = good, bad.dl_tensor.dtype.code = kDLComplex;
    REFUSED("expected bool", pillion_tensor_from_dlpack(client, &bad, &x));
    bad = good, bad.dl_tensor.device.device_type = kDLVulkan;
    REFUSED("device type", pillion_tensor_from_dlpack(client, &bad, &x));
    bad = good, bad.dl_tensor.ndim = -1;
    REFUSED("axes", pillion_tensor_from_dlpack(client, &bad, &x));
    bad = good, bad.dl_tensor.data = NULL;
    REFUSED("no data", pillion_tensor_from_dlpack(client, &bad, &x));
    CHECK(deletions == 0);
}

int main(void) {
    pillion_client *client = new_client();
    private_memory_is_copied_at_each_call(client);
    shared_memory_goes_out_and_comes_back(client);
    a_refused_tensor_stays_its_callers(client);
    pillion_client_free(client);
    return 0;
}
