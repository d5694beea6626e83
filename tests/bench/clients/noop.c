// The C contender of the `clients` case. tests/bench/src/clients.rs gives the protocol.
#define _POSIX_C_SOURCE 200809L
#include <pillion.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void check(pillion_status status) {
    if (status != PILLION_OK) {
        fprintf(stderr, "%s\n", pillion_last_error());
        exit(1);
    }
}

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv) {
    (void)argv;
    pillion_client *client;
    pillion_model *model;
    pillion_tensor *input;
    pillion_request *request;
    check(pillion_connect(NULL, &client));
    check(pillion_client_model(client, "noop", &model));
    check(pillion_tensor_new(client, PILLION_FLOAT32, (int64_t[]){1, 4}, 2, &input));
    check(pillion_request_new(model, &request));
    check(pillion_request_input(request, "input", input));
    pillion_prepared *prepared = NULL;
    if (argc > 1) check(pillion_request_prepare(request, &prepared));

    for (size_t calls; scanf("%zu", &calls) == 1;) {
        long long *times = calloc(calls, sizeof *times);
        if (!times) return 1;
        for (size_t at = 0; at < calls; at++) {
            pillion_result *result = NULL;
            long long started = now_ns();
            check(prepared ? pillion_prepared_run(prepared, NULL)
                           : pillion_request_infer(request, &result));
            pillion_result_free(result);
            times[at] = now_ns() - started;
        }
        for (size_t at = 0; at < calls; at++) printf("%lld ", times[at]);
        printf("\n");
        fflush(stdout);
        free(times);
    }
    return 0;
}
