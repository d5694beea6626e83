// What the backends here use of Triton, whose wheel has no headers.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct Error Error;
typedef struct Input Input;
typedef struct Instance Instance;
typedef struct Output Output;
typedef struct Request Request;
typedef struct Response Response;
enum { MEMORY_CPU = 0, TYPE_UINT8 = 2, RESPONSE_COMPLETE_FINAL = 1, REQUEST_RELEASE_ALL = 1 };

Error *TRITONBACKEND_InputProperties(Input *input, const char **name, int *type,
                                     const int64_t **shape, uint32_t *rank, uint64_t *size,
                                     uint32_t *pieces);
Error *TRITONBACKEND_InputBuffer(Input *input, uint32_t index, const void **buffer, uint64_t *size,
                                 int *memory, int64_t *device);
Error *TRITONBACKEND_ModelInstanceReportStatistics(Instance *instance, Request *request,
                                                   bool success, uint64_t start,
                                                   uint64_t compute_start, uint64_t compute_end,
                                                   uint64_t end);
Error *TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance *instance, uint64_t rows,
                                                        uint64_t start, uint64_t compute_start,
                                                        uint64_t compute_end, uint64_t end);
Error *TRITONBACKEND_RequestInputByIndex(Request *request, uint32_t index, Input **input);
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
        fprintf(stderr, "backend: %s\n", TRITONSERVER_ErrorMessage(error));
        _Exit(1);
    }
}
