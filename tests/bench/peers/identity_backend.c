// A Triton backend that copies its one input to its one output, and reports its
// statistics: the work that pillion does for `backend: "identity"`.
#define _POSIX_C_SOURCE 199309L
#include <string.h>
#include <time.h>

#include "backend.h"

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static void give_back(Request *request, Response *response) {
    Input *input;
    Output *output;
    const char *name;
    const int64_t *shape;
    int type, memory = MEMORY_CPU;
    uint32_t rank, pieces;
    uint64_t size;
    int64_t device = 0;
    void *buffer;
    check(TRITONBACKEND_RequestInputByIndex(request, 0, &input));
    check(TRITONBACKEND_InputProperties(input, NULL, &type, &shape, &rank, &size, &pieces));
    check(TRITONBACKEND_RequestOutputName(request, 0, &name));
    check(TRITONBACKEND_ResponseOutput(response, &output, name, type, shape, rank));
    check(TRITONBACKEND_OutputBuffer(output, &buffer, size, &memory, &device));
    char *end = buffer;
    for (uint32_t at = 0; at < pieces; at++) {
        const void *piece;
        check(TRITONBACKEND_InputBuffer(input, at, &piece, &size, &memory, &device));
        memcpy(end, piece, size);
        end += size;
    }
}

Error *TRITONBACKEND_ModelInstanceExecute(Instance *instance, Request **requests, uint32_t count) {
    uint64_t start = now();
    for (uint32_t at = 0; at < count; at++) {
        Response *response;
        check(TRITONBACKEND_ResponseNew(&response, requests[at]));
        give_back(requests[at], response);
        uint64_t end = now();
        check(TRITONBACKEND_ModelInstanceReportStatistics(instance, requests[at], true, start, start,
                                                          end, end));
        check(TRITONBACKEND_ResponseSend(response, RESPONSE_COMPLETE_FINAL, NULL));
        check(TRITONBACKEND_RequestRelease(requests[at], REQUEST_RELEASE_ALL));
    }
    uint64_t end = now();
    check(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, count, start, start, end, end));
    return NULL;
}
