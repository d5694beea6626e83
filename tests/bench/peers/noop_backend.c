// A Triton backend that computes nothing. It reports no statistics either, which spares Triton
// work that a real backend would give it.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// Triton's wheel has no headers.
typedef struct Error Error;
typedef struct Instance Instance;
typedef struct Output Output;
typedef struct Request Request;
typedef struct Response Response;
enum { MEMORY_CPU = 0, TYPE_UINT8 = 2, RESPONSE_COMPLETE_FINAL = 1, REQUEST_RELEASE_ALL = 1 };

Error *TRITONBACKEND_RequestOutputCount(Request *request, uint32_t *count);
Error *TRITONBACKEND_RequestOutputName(Request *request, uint32_t index, const char **name);
Error *TRITONBACKEND_RequestRelease(Request *request, uint32_t flags);
Error *TRITONBACKEND_ResponseNew(Response **response, Request *request);
Error *TRITONBACKEND_ResponseOutput(Response *response, Output **output, const char *name, int type,
                                    const int64_t *shape, uint32_t rank);
Error *TRITONBACKEND_ResponseSend(Response *response, uint32_t flags, Error *error);
Error *TRITONBACKEND_OutputBuffer(Output *output, void **buffer, uint64_t size, int *memory,
                                  int64_t *device);
const char *TRITONSERVER_ErrorMessage(Error *error);

// A benchmark that went on after a failure would time something else.
static void check(Error *error) {
    if (error) {
        fprintf(stderr, "noop backend: %s\n", TRITONSERVER_ErrorMessage(error));
        _Exit(1);
    }
}

static void add_one_byte(Request *request, Response *response) {
    const char *name;
    Output *output;
    void *buffer;
    int memory = MEMORY_CPU;
    int64_t device = 0;
    check(TRITONBACKEND_RequestOutputName(request, 0, &name));
    check(TRITONBACKEND_ResponseOutput(response, &output, name, TYPE_UINT8, (int64_t[]){1}, 1));
    check(TRITONBACKEND_OutputBuffer(output, &buffer, 1, &memory, &device));
}

Error *TRITONBACKEND_ModelInstanceExecute(Instance *instance, Request **requests, uint32_t count) {
    (void)instance;
    for (uint32_t at = 0; at < count; at++) {
        Response *response;
        uint32_t outputs;
        check(TRITONBACKEND_ResponseNew(&response, requests[at]));
        check(TRITONBACKEND_RequestOutputCount(requests[at], &outputs));
        if (outputs) add_one_byte(requests[at], response);
        check(TRITONBACKEND_ResponseSend(response, RESPONSE_COMPLETE_FINAL, NULL));
        check(TRITONBACKEND_RequestRelease(requests[at], REQUEST_RELEASE_ALL));
    }
    return NULL;
}
