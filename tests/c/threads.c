// Threads that share a client, and so read each other's replies and reuse each other's memory.
#include "check.h"

#include <pthread.h>

enum { THREADS = 4, CALLS = 300 };

static pillion_client *client;

static void *call_often(void *first) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    for (int call = 0; call < CALLS; call++) {
        float value = *(int *)first + call;
        pillion_tensor *x = new_row(client, value);
        OK(pillion_request_input(request, "x", x));
        pillion_tensor_free(x);
        call_double(request, value);
        CHECK(call > 0 || !strcmp(pillion_last_error(), ""));
        REFUSED("is NULL", pillion_client_progress(NULL));
    }
    pillion_request_free(request);
    return NULL;
}

static void *wait_until_cancelled(void *pending) {
    pillion_result *result;
    FAILS(PILLION_CANCELLED, "cancelled", pillion_pending_wait(pending, &result));
    return NULL;
}

static void *infer_until_closed(void *request) {
    pillion_result *result;
    pillion_status status;
    // The main thread's probes get in its way too.
    while ((status = pillion_request_infer(request, &result)) == PILLION_INVALID_REQUEST) continue;
    FAILS(PILLION_UNAVAILABLE, "closed", status);
    return NULL;
}

static void one_thread_ends_the_wait_of_another(void) {
    pillion_request *request = new_request(client, "double.onnx", IN_PAIRS);
    pillion_tensor *x = new_row(client, 0);
    pillion_pending *pending;
    pthread_t thread;
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_submit(request, &pending));
    CHECK(pthread_create(&thread, NULL, wait_until_cancelled, pending) == 0);
    usleep(10000);
    OK(pillion_pending_cancel(pending));
    pthread_join(thread, NULL);
    pillion_pending_free(pending);

    CHECK(pthread_create(&thread, NULL, infer_until_closed, request) == 0);
    while (pillion_request_priority(request, 0) == PILLION_OK) usleep(1000);
    REFUSED("another thread", pillion_request_priority(request, 0));
    OK(pillion_client_close(client));
    pthread_join(thread, NULL);
    pillion_tensor_free(x);
    pillion_request_free(request);
}

int main(void) {
    pthread_t threads[THREADS];
    int firsts[THREADS];
    client = new_client();
    for (int at = 0; at < THREADS; at++) {
        firsts[at] = 1000 * at;
        CHECK(pthread_create(&threads[at], NULL, call_often, &firsts[at]) == 0);
    }
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    one_thread_ends_the_wait_of_another();
    pillion_client_free(client);
    return 0;
}
