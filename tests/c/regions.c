// Host memory that the program has already.
#include "check.h"

#include <fcntl.h>
#include <sys/mman.h>

enum { FILE_SIZE = 8192, START = 4096, SIZE = 256 };

static float *map(int fd) {
    CHECK(fd >= 0 && ftruncate(fd, FILE_SIZE) == 0);
    char *file = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(file != MAP_FAILED);
    return (float *)(file + START);
}

static void doubles_in_place(pillion_client *client, pillion_region *region, float *memory) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    pillion_tensor *x, *y;
    pillion_result *result;
    void *address;
    REFUSED("do not fit", pillion_region_tensor(region, SIZE - 4, PILLION_FLOAT32, SHAPE(2), &x));
    REFUSED("do not fit", pillion_region_tensor(region, SIZE_MAX, PILLION_FLOAT32, SHAPE(2), &x));
    REFUSED("pillion_region_new", pillion_region_write(region, 0, memory, 4));
    OK(pillion_region_tensor(region, 0, PILLION_FLOAT32, SHAPE(1, 4), &x));
    OK(pillion_region_tensor(region, 64, PILLION_FLOAT32, SHAPE(1, 4), &y));
    if (pillion_region_data(region, &address) == PILLION_OK) {
        CHECK(address == memory && floats(y) == memory + 16);
        REFUSED("aligned", pillion_region_tensor(region, 1, PILLION_FLOAT32, SHAPE(1), &x));
    } else {
        REFUSED("own mapping", pillion_tensor_data(y, &address, NULL));
    }
    pillion_region_free(region);

    memory[3] = 21, memory[16 + 3] = 0;
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_output(request, "y", y));
    OK(pillion_request_infer(request, &result));
    CHECK(memory[16 + 3] == 42 && stat_of(result, PILLION_STAT_BYTES_COPIED) == 0);
    pillion_result_free(result);
    pillion_request_free(request);
    pillion_tensor_free(x);
    pillion_tensor_free(y);
}

int main(void) {
    pillion_client *client = new_client();
    pillion_region *region;

    int fd = memfd_create("frames", MFD_ALLOW_SEALING);
    float *memory = map(fd);
    OK(pillion_region_from_pointer(client, NULL, memory, SIZE, &region));
    doubles_in_place(client, region, memory);
    OK(pillion_region_from_fd(client, fd, START, SIZE, &region));
    doubles_in_place(client, region, memory);
    CHECK(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    REFUSED("", pillion_region_from_fd(client, fd, START, FILE_SIZE, &region));
    OK(pillion_region_from_fd(client, fd, START, SIZE, &region));
    CHECK(close(fd) == 0);
    doubles_in_place(client, region, memory);

    char name[64];
    snprintf(name, sizeof name, "/pillion-c-test-%d", (int)getpid());
    FAILS(PILLION_NOT_FOUND, name, pillion_region_from_name(client, name, 0, SIZE, &region));
    memory = map(shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600));
    pillion_status status = pillion_region_from_name(client, name, START, SIZE, &region);
    shm_unlink(name);
    OK(status);
    doubles_in_place(client, region, memory);
    pillion_client_free(client);
    return 0;
}
