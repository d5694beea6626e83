// A program that knows nothing of pillion. It opens the ONNX Runtime that ORT_DYLIB_PATH names.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>

static const OrtApi *api;

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void check(OrtStatus *status) {
    if (status) fail(api->GetErrorMessage(status));
}

int main(int count, char **arguments) {
    if (count != 3) fail("expected a model and a number");
    void *library = dlopen(getenv("ORT_DYLIB_PATH"), RTLD_NOW);
    if (!library) fail(dlerror());
    const OrtApiBase *(*get_base)(void) = dlsym(library, "OrtGetApiBase");
    api = get_base()->GetApi(ORT_API_VERSION);

    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "program", &env));
    check(api->CreateSessionOptions(&options));
    check(api->CreateSession(env, arguments[1], options, &session));

    float x[] = {atof(arguments[2]), atof(arguments[2]) + 1}, *y;
    OrtMemoryInfo *cpu;
    OrtValue *input, *output = NULL;
    check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
    check(api->CreateTensorWithDataAsOrtValue(cpu, x, sizeof x, (int64_t[]){1, 2}, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
    check(api->Run(session, NULL, (const char *[]){"x"}, (const OrtValue *[]){input}, 1,
                   (const char *[]){"y"}, 1, &output));
    check(api->GetTensorMutableData(output, (void **)&y));
    printf("%g %g\n", y[0], y[1]);
    fflush(stdout);
    getchar();
}
