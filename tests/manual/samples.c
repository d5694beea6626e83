// The samples of docs/c.md, with the names that they assume.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <pillion.h>
#include <poll.h>
#include <stdio.h>

static pillion_client *client;
static pillion_model *model;
static pillion_request *request;
static pillion_result *result;

static float *floats(const pillion_tensor *tensor) {
    void *data;
    assert(!pillion_tensor_data(tensor, &data, NULL));
    return data;
}

static void print_first(const char *label, const pillion_result *answer, const char *output) {
    const void *data;
    size_t count;
    assert(!pillion_result_data(answer, output, PILLION_FLOAT32, &data, &count));
    printf("%s %g of %zu\n", label, *(const float *)data, count);
}

static void start_request(const char *name) {
    assert(!pillion_client_model(client, name, &model) && !pillion_request_new(model, &request));
}

static bool capture(pillion_tensor *x) { return ++*floats(x) <= 3; }
static void show(pillion_tensor *y) { printf("shown %g\n", *floats(y)); }

int main(void) {
    static float pixels[3 * 224 * 224] = {7};
    size_t size = sizeof pixels;
#include "docs/c.md#the-c-library c"
    print_first("call", result, "logits");

    pillion_pending *pending;
    result = NULL;
#include "docs/c.md#the-c-library c 3"
    print_first("event loop", result, "logits");

    pillion_tensor *x, *y;
    pillion_prepared *call;
    assert(!pillion_tensor_new(client, PILLION_FLOAT32, (int64_t[]){1, 1}, 2, &x));
    assert(!pillion_tensor_new(client, PILLION_FLOAT32, (int64_t[]){1, 1}, 2, &y));
    *floats(x) = 0;
    start_request("model");
#include "docs/c.md#the-c-library c 2"
}
