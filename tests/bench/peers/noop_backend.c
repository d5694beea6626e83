// A Triton backend that computes nothing. It reports no statistics either, which spares Triton
// work that a real backend would give it.
#include "backend.h"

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
