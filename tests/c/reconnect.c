// A client that outlives the process that serves it.
#include "check.h"

#include <poll.h>
#include <signal.h>

static pid_t serving_pid(pillion_client *client) {
    char *status;
    OK(pillion_client_status(client, &status));
    const char *field = strstr(status, "\"serving_pid\":");
    int pid = 0;
    CHECK(field && sscanf(field, "\"serving_pid\":%d", &pid) == 1 && pid > 1);
    pillion_string_free(status);
    return pid;
}

static void crash(pid_t pid) {
    CHECK(kill(pid, SIGKILL) == 0);
    while (kill(pid, 0) == 0) usleep(1000);
}

static void idle_handles_go_on(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", NULL);
    pillion_tensor *x = new_row(client, 1), *y;
    pillion_result *earlier, *result;
    const void *values;
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_infer(request, &earlier));
    OK(pillion_result_tensor(earlier, "y", &y));

    crash(serving_pid(client));
    CHECK(call_double(request, 1) == 0);
    OK(pillion_request_input(request, "x", y));
    OK(pillion_request_infer(request, &result));
    OK(pillion_result_data(result, "y", PILLION_FLOAT32, &values, NULL));
    CHECK(((const float *)values)[3] == 16);
    check_doubled(earlier, 1);

    pillion_result_free(earlier);
    pillion_result_free(result);
    pillion_tensor_free(x);
    pillion_tensor_free(y);
    pillion_request_free(request);
}

static pillion_status finish(pillion_client *client, int descriptor, pillion_pending *pending) {
    struct pollfd watch = {.fd = descriptor, .events = POLLIN};
    pillion_result *result;
    for (bool done; !pillion_pending_is_done(pending, &done) && !done;) {
        CHECK(poll(&watch, 1, 60000) == 1);
        OK(pillion_client_progress(client));
    }
    pillion_status status = pillion_pending_wait(pending, &result);
    if (status == PILLION_OK) {
        check_doubled(result, 1);
        pillion_result_free(result);
    }
    pillion_pending_free(pending);
    return status;
}

static void an_event_loop_goes_on(pillion_client *client) {
    pillion_request *request = new_request(client, "double.onnx", IN_PAIRS);
    pillion_tensor *x = new_row(client, 1);
    pillion_pending *first, *second;
    int descriptor;
    OK(pillion_client_poll_fd(client, &descriptor));
    OK(pillion_request_input(request, "x", x));
    OK(pillion_request_submit(request, &first));
    crash(serving_pid(client));
    FAILS(PILLION_UNAVAILABLE, "reconnects", finish(client, descriptor, first));

    OK(pillion_request_submit(request, &first));
    OK(pillion_request_submit(request, &second));
    OK(finish(client, descriptor, first));
    OK(finish(client, descriptor, second));

    OK(pillion_request_latest_only(request, "camera"));
    OK(pillion_request_submit(request, &first));
    OK(pillion_request_submit(request, &second));
    CHECK(finish(client, descriptor, first) == PILLION_CANCELLED);
    OK(pillion_request_latest_only(request, NULL));
    call_double(request, 1);
    OK(finish(client, descriptor, second));
    pillion_tensor_free(x);
    pillion_request_free(request);
}

int main(void) {
    pillion_client *client = new_client();
    idle_handles_go_on(client);
    an_event_loop_goes_on(client);
    pillion_client_free(client);
    return 0;
}
