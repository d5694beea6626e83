// What the C tests share. Each runs in the fixtures' folder, with PILLION_SOCKET set.
#define _GNU_SOURCE
#include <pillion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == PILLION_OK)
#define FAILS(status, words, call) CHECK((call) == (status) && strstr(pillion_last_error(), words))
#define REFUSED(words, call) FAILS(PILLION_INVALID_REQUEST, words, call)
// Two arguments: a shape and its rank.
#define SHAPE(...) (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)

// A request of one row stays in this model's queue until a second comes.
#define IN_PAIRS "max_batch = 2\nmax_wait = '60s'"

static inline void check(bool holds, const char *text, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, text, pillion_last_error());
    _exit(1);
}

static inline pillion_client *new_client(void) {
    pillion_client *client;
    OK(pillion_connect(NULL, &client));
    return client;
}

static inline pillion_request *new_request(pillion_client *client, const char *path,
                                           const char *settings) {
    pillion_model *model;
    pillion_request *request;
    OK(pillion_client_load(client, path, NULL, settings, &model));
    OK(pillion_request_new(model, &request));
    pillion_model_free(model);
    return request;
}

static inline float *floats(const pillion_tensor *tensor) {
    void *data;
    OK(pillion_tensor_data(tensor, &data, NULL));
    return data;
}

// [[first, first + 1, first + 2, first + 3]]
static inline pillion_tensor *new_row(pillion_client *client, float first) {
    pillion_tensor *tensor;
    OK(pillion_tensor_new(client, PILLION_FLOAT32, SHAPE(1, 4), &tensor));
    for (int at = 0; at < 4; at++) floats(tensor)[at] = first + at;
    return tensor;
}

static inline void check_doubled(const pillion_result *result, float first) {
    const void *y;
    size_t count;
    OK(pillion_result_data(result, "y", PILLION_FLOAT32, &y, &count));
    CHECK(count == 4);
    for (int at = 0; at < 4; at++) CHECK(((const float *)y)[at] == 2 * (first + at));
}

static inline double stat_of(const pillion_result *result, pillion_stat which) {
    double figure;
    OK(pillion_result_stat(result, which, &figure));
    return figure;
}

// Calls double.onnx, checks its answer, and gives the bytes copied.
static inline double call_double(pillion_request *request, float first) {
    pillion_result *result;
    OK(pillion_request_infer(request, &result));
    check_doubled(result, first);
    double copied = stat_of(result, PILLION_STAT_BYTES_COPIED);
    pillion_result_free(result);
    return copied;
}

static inline bool is_busy(const pillion_tensor *tensor) {
    bool busy;
    OK(pillion_tensor_is_busy(tensor, &busy));
    return busy;
}
