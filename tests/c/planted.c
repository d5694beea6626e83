// Faults that the sanitizers must still find in a program that uses the library.
#include "check.h"

#include <pthread.h>

static pillion_tensor *tensor;
// A whole granule of ThreadSanitizer's, so that no other access pushes its record out.
static double plain[1];
static int has_written;

static void *write_both(void *unused) {
    floats(tensor)[0] = 1;
    plain[0] = 1;
    // This orders nothing, as far as the sanitizer is concerned.
    __atomic_store_n(&has_written, 1, __ATOMIC_RELAXED);
    return unused;
}

int main(int argc, char **argv) {
    pillion_client *client = new_client();
    pillion_request *request = new_request(client, "builtin:noop", NULL);
    pthread_t thread;
    CHECK(argc == 2);
    OK(pillion_tensor_new(client, PILLION_FLOAT32, SHAPE(4), &tensor));
    CHECK(pthread_create(&thread, NULL, write_both, NULL) == 0);
    while (!__atomic_load_n(&has_written, __ATOMIC_RELAXED)) usleep(1000);

    if (!strcmp(argv[1], "tensor-race")) floats(tensor)[0] = 2;
    if (!strcmp(argv[1], "input-race"))
        OK(pillion_request_input_data(request, "input", PILLION_FLOAT64, NULL, 0, plain, 8));
    pthread_join(thread, NULL);

    const int64_t *shape;
    OK(pillion_tensor_describe(tensor, NULL, &shape, NULL, NULL));
    pillion_tensor_free(tensor);
    if (!strcmp(argv[1], "use-after-free")) printf("%d\n", (int)shape[0]);
    if (!strcmp(argv[1], "leak"))
        for (int at = 0; at < 10; at++) new_row(client, 0);
    pillion_request_free(request);
    pillion_client_free(client);
    return 0;
}
