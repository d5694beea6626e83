// Sends frames to the model `echo` for ever, and checks each answer.

#include <fcntl.h>
#include <pillion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void check(pillion_status status) {
    if (status) fail(pillion_last_error());
}

// Its pages are reserved, or a full /dev/shm would show as SIGBUS at the first write.
static pillion_region *named_region(pillion_client *client, const char *name, size_t size) {
    pillion_region *region;
    int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    if (file < 0) fail("cannot open the region");
    int error = posix_fallocate(file, 0, (off_t)size);
    if (error) fail(strerror(error));
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) fail("cannot map the region");
    check(pillion_region_from_pointer(client, NULL, memory, size, &region));
    return region;
}

int main(void) {
    const char *mib = getenv("FRAME_MIB"), *name = getenv("REGION_NAME");
    int64_t size = (mib ? atoll(mib) : 1) << 20, shape[] = {1, size};

    pillion_connect_options *options;
    pillion_client *client;
    pillion_model *model;
    check(pillion_connect_options_new(&options));
    check(pillion_connect_options_name(options, "c-app"));
    check(pillion_connect_options_timeout(options, 60));
    check(pillion_connect(options, &client));
    check(pillion_client_model(client, "echo", &model));

    pillion_region *region = name ? named_region(client, name, 2 * size) : NULL;
    pillion_tensor *tensors[2];
    void *data[2];
    for (int at = 0; at < 2; at++) {
        size_t bytes;
        check(region ? pillion_region_tensor(region, at * size, PILLION_UINT8, shape, 2, &tensors[at])
                     : pillion_tensor_new(client, PILLION_UINT8, shape, 2, &tensors[at]));
        check(pillion_tensor_data(tensors[at], &data[at], &bytes));
    }
    pillion_request *request;
    check(pillion_request_new(model, &request));
    check(pillion_request_input(request, "input", tensors[0]));
    check(pillion_request_output(request, "output", tensors[1]));

    long answered = 0, interrupted = 0;
    time_t last_report = 0;
    for (unsigned char number = 0;; number++) {
        pillion_result *result;
        memset(data[0], number, size);
        pillion_status status = pillion_request_infer(request, &result);
        if (status == PILLION_UNAVAILABLE) {
            // The daemon is restarting, and the next call waits for it.
            interrupted++;
            continue;
        }
        check(status);
        pillion_result_free(result);
        if (memcmp(data[0], data[1], size)) fail("a wrong answer");
        answered++;
        if (time(NULL) != last_report) {
            printf("%ld frames of %ld bytes answered, %ld interrupted\n", answered, (long)size, interrupted);
            fflush(stdout);
            last_report = time(NULL);
        }
    }
}
