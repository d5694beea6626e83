// A program on pillion's own C library.
#include <pillion.h>
#include <stdio.h>
#include <stdlib.h>

static void check(pillion_status status) {
    if (status == PILLION_OK) return;
    fprintf(stderr, "%s\n", pillion_last_error());
    exit(1);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    pillion_client *client;
    pillion_model *model;
    pillion_request *request;
    check(pillion_connect(NULL, &client));
    check(pillion_client_load(client, arguments[1], NULL, NULL, &model));
    check(pillion_request_new(model, &request));

    float x[] = {atof(arguments[2]), atof(arguments[2]) + 1};
    const float *y;
    size_t length;
    pillion_result *result;
    check(pillion_request_input_data(request, "x", PILLION_FLOAT32, (int64_t[]){1, 2}, 2, x, sizeof x));
    check(pillion_request_infer(request, &result));
    check(pillion_result_data(result, "y", PILLION_FLOAT32, (const void **)&y, &length));
    printf("%g %g\n", y[0], y[1]);
    fflush(stdout);
    getchar();
}
