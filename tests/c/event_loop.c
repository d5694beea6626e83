// Calls in flight: polling, timeouts and cancelling.
#include "check.h"

#include <dirent.h>
#include <poll.h>

static int thread_count(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static void turn(pillion_client *client) {
    struct pollfd watch = {.events = POLLIN};
    OK(pillion_client_poll_fd(client, &watch.fd));
    CHECK(poll(&watch, 1, 60000) == 1);
    OK(pillion_client_progress(client));
}

static bool is_done(const pillion_pending *pending) {
    bool done;
    OK(pillion_pending_is_done(pending, &done));
    return done;
}

static void one_request_has_many_calls_in_flight(pillion_client *client) {
    enum { CALLS = 200 };
    pillion_request *request = new_request(client, "double.onnx", IN_PAIRS);
    pillion_pending *calls[CALLS];
    for (int at = 0; at < CALLS; at++) {
        pillion_tensor *x = new_row(client, at);
        OK(pillion_request_input(request, "x", x));
        pillion_tensor_free(x);
        OK(pillion_request_submit(request, &calls[at]));
    }
    pillion_request_free(request);
    for (int at = 0; at < CALLS; at++) {
        pillion_result *result;
        while (!is_done(calls[at])) turn(client);
        OK(pillion_pending_wait(calls[at], &result));
        REFUSED("taken already", pillion_pending_wait(calls[at], &result));
        check_doubled(result, at);
        CHECK(stat_of(result, PILLION_STAT_BATCH_SIZE) == 2);
        pillion_result_free(result);
        pillion_pending_free(calls[at]);
    }
}

static void calls_end_early(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", IN_PAIRS);
    pillion_tensor *x = new_row(client, 1), *y = new_row(client, 0);
    pillion_pending *pending, *second;
    pillion_result *result;
    bool done;
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_output(request, "y", y));
    OK(pillion_request_submit(request, &pending));
    OK(pillion_pending_wait_for(pending, 0.01, &done));
    CHECK(!done && is_busy(x) && is_busy(y));
    REFUSED("in flight", pillion_request_submit(request, &second));
    OK(pillion_pending_cancel(pending));
    FAILS(PILLION_CANCELLED, "cancelled", pillion_pending_wait(pending, &result));
    REFUSED("taken already", pillion_pending_wait(pending, &result));
    pillion_pending_free(pending);
    while (is_busy(y)) turn(client);

    OK(pillion_request_submit(request, &pending));
    pillion_pending_free(pending);
    while (is_busy(y)) turn(client);

    OK(pillion_request_timeout(request, 0));
    FAILS(PILLION_DEADLINE_EXCEEDED, "timeout", pillion_request_infer(request, &result));
    while (is_busy(y)) turn(client);

    OK(pillion_request_timeout(request, PILLION_FOREVER));
    OK(pillion_request_submit(request, &pending));
    OK(pillion_client_close(client));
    FAILS(PILLION_UNAVAILABLE, "closed", pillion_client_progress(client));
    CHECK(is_done(pending));
    FAILS(PILLION_UNAVAILABLE, "closed", pillion_pending_wait(pending, &result));
    pillion_pending_free(pending);
    pillion_tensor_free(x);
    pillion_tensor_free(y);
    pillion_request_free(request);
}

int main(void) {
    int threads = thread_count();
    pillion_client *client = new_client();
    one_request_has_many_calls_in_flight(client);
    CHECK(thread_count() == threads);
    calls_end_early(client);
    pillion_client_free(client);
    return 0;
}
