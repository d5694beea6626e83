// An ordinary program on ONNX Runtime's header, which knows nothing of pillion. Its arguments are a
// model and then steps, such as `open describe run:3`. test_c_api.py compares what it prints.
#include <onnxruntime_cxx_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <future>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <type_traits>

extern "C" OrtStatus *OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions *, int);

namespace {

using Values = std::vector<Ort::Value>;
using Names = std::vector<const char *>;

Ort::AllocatorWithDefaultOptions allocator;

template <class Visit> bool with_numbers(Ort::Value &value, Visit visit) {
    switch (value.GetTensorTypeAndShapeInfo().GetElementType()) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: visit(value.GetTensorMutableData<float>()); break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: visit(value.GetTensorMutableData<double>()); break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64: visit(value.GetTensorMutableData<int64_t>()); break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32: visit(value.GetTensorMutableData<int32_t>()); break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: visit(value.GetTensorMutableData<uint8_t>()); break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: visit(value.GetTensorMutableData<bool>()); break;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING: return false;
    default: visit(value.GetTensorMutableData<uint16_t>());
    }
    return true;
}

// Small whole numbers that depend on `seed`, with zeros among them.
void fill(Ort::Value &value, size_t seed) {
    size_t count = value.GetTensorTypeAndShapeInfo().GetElementCount();
    auto numbers = [&](auto *data) {
        size_t limit = std::is_integral_v<std::remove_pointer_t<decltype(data)>> ? 2 : 3;
        for (size_t at = 0; at < count; at++) data[at] = (at + seed) % 3 % limit;
    };
    if (with_numbers(value, numbers)) return;
    for (size_t at = 0; at < count; at++) {
        std::string text = std::string("a\0b", 3) + std::to_string(at + seed);
        text.copy(value.GetResizedStringTensorElementBuffer(at, text.size()), text.size());
    }
}

// Its type, its shape, and up to 16 elements from all over it.
std::string show(Ort::Value &value) {
    std::ostringstream text;
    auto info = value.GetTensorTypeAndShapeInfo();
    text << "type " << info.GetElementType() << " shape";
    for (int64_t length : info.GetShape()) text << ' ' << length;
    text << " :";
    size_t count = info.GetElementCount(), step = count / 16 + 1;
    auto numbers = [&](auto *data) {
        for (size_t at = 0; at < count; at += step) text << ' ' << +data[at];
    };
    if (!with_numbers(value, numbers)) {
        for (size_t at = 0; at < count; at += step) text << ' ' << value.GetStringTensorElement(at);
    }
    return text.str() + '\n';
}

void print(Values &&values) {
    for (auto &value : values) std::cout << show(value);
}

void describe(const char *name, const Ort::TypeInfo &type) {
    std::cout << name << " kind " << type.GetONNXType();
    if (type.GetONNXType() == ONNX_TYPE_TENSOR) {
        auto info = type.GetTensorTypeAndShapeInfo();
        auto shape = info.GetShape();
        Names axes(shape.size());
        info.GetSymbolicDimensions(axes.data(), axes.size());
        std::cout << " type " << info.GetElementType();
        for (size_t at = 0; at < shape.size(); at++) std::cout << ' ' << shape[at] << axes[at];
    }
    std::cout << '\n';
}

// An entry that newer.c adds to the table.
template <class... Arguments> void call_newer(size_t slot, Arguments... arguments) {
    auto *table = reinterpret_cast<OrtStatus *(*const *)(Arguments...)>(&Ort::GetApi());
    Ort::ThrowOnError(table[slot](arguments...));
}

struct Program {
    std::string path;
    Ort::Env env{ORT_LOGGING_LEVEL_FATAL};
    Ort::CustomOpDomain domain{"example"};
    Ort::MemoryInfo cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    float five = 5;
    Ort::Value factor = Ort::Value::CreateTensor(cpu, &five, 1, nullptr, 0);
    Ort::SessionOptions options;
    Ort::RunOptions run_options;
    Ort::Session session{nullptr};
    std::vector<Ort::AllocatedStringPtr> texts;
    Names inputs, outputs;
    Values kept;
    size_t seed = 0, least_rank = 0;

    void open(Ort::Session opened) {
        session = std::move(opened);
        inputs.clear();
        outputs.clear();
        for (size_t at = 0; at < session.GetInputCount(); at++) {
            inputs.push_back(texts.emplace_back(session.GetInputNameAllocated(at, allocator)).get());
        }
        for (size_t at = 0; at < session.GetOutputCount(); at++) {
            texts.push_back(session.GetOutputNameAllocated(at, allocator));
            outputs.push_back(texts.back().get());
        }
    }

    void describe_all() {
        for (size_t at = 0; at < inputs.size(); at++) {
            describe(inputs[at], session.GetInputTypeInfo(at));
        }
        for (size_t at = 0; at < outputs.size(); at++) {
            describe(outputs[at], session.GetOutputTypeInfo(at));
        }
        auto about = session.GetModelMetadata();
        std::cout << about.GetProducerNameAllocated(allocator).get() << ' '
                  << about.GetGraphNameAllocated(allocator).get() << ' ' << about.GetVersion();
        for (auto &key : about.GetCustomMetadataMapKeysAllocated(allocator)) {
            std::cout << ' ' << about.LookupCustomMetadataMapAllocated(key.get(), allocator).get();
        }
#if ORT_API_VERSION >= 23
        std::cout << ' ' << session.GetMemoryInfoForInputs().size() << ' '
                  << session.GetEpDeviceForInputs().size();
#endif
        std::cout << '\n';
    }

    // Each free axis has that length.
    Values make_inputs(int64_t length, size_t first) {
        Values values;
        for (size_t at = 0; at < inputs.size(); at++) {
            auto type = session.GetInputTypeInfo(at);
            auto info = type.GetTensorTypeAndShapeInfo();
            auto shape = info.GetShape();
            std::replace(shape.begin(), shape.end(), int64_t{-1}, length);
            shape.resize(std::max(shape.size(), least_rank), 1);
            auto element = info.GetElementType();
            values.push_back(Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), element));
            fill(values.back(), first);
        }
        return values;
    }

    Values run(const Values &values, const Names &names) {
        return session.Run(run_options, names.data(), values.data(), values.size(), outputs.data(),
                           outputs.size());
    }

    Values run(int64_t length) { return run(make_inputs(length, seed++), inputs); }

    void run_into(int64_t length, Values &places) {
        Values values = make_inputs(length, seed++);
        session.Run(run_options, inputs.data(), values.data(), values.size(), outputs.data(),
                    places.data(), places.size());
    }

    void run_in_threads(int64_t length) {
        std::vector<std::future<std::string>> threads;
        for (size_t thread = 0; thread < 4; thread++) {
            threads.push_back(std::async(std::launch::async, [=] {
                std::string text;
                for (size_t at = 0; at < 25; at++) {
                    text += show(run(make_inputs(length, thread + at), inputs)[0]);
                }
                return text;
            }));
        }
        for (auto &thread : threads) std::cout << thread.get();
    }

#if ORT_API_VERSION >= 16
    void run_async(int64_t length) {
        Values values = make_inputs(length, seed++), places;
        while (places.size() < outputs.size()) places.emplace_back(nullptr);
        std::promise<size_t> done;
        auto callback = [](void *promise, OrtValue **, size_t count, OrtStatus *status) {
            static_cast<std::promise<size_t> *>(promise)->set_value(Ort::Status(status).IsOK() ? count : 0);
        };
        auto count = done.get_future();
        session.RunAsync(run_options, inputs.data(), values.data(), values.size(), outputs.data(),
                         places.data(), places.size(), callback, &done);
        std::cout << count.get() << " outputs\n";
        print(std::move(places));
    }
#endif

    // `between` comes between its runs.
    void bind(int64_t length, const std::function<void()> &between) {
        Ort::IoBinding binding(session);
        auto bind_inputs = [&] {
            // They are released before the run.
            Values values = make_inputs(length, seed++);
            for (size_t at = 0; at < inputs.size(); at++) binding.BindInput(inputs[at], values[at]);
        };
        auto run_bound = [&] {
            binding.SynchronizeInputs();
            session.Run(run_options, binding);
            binding.SynchronizeOutputs();
            for (auto &name : binding.GetOutputNames()) std::cout << name << '\n';
            print(binding.GetOutputValues());
        };
        bind_inputs();
        for (auto name = outputs.rbegin(); name != outputs.rend(); name++) binding.BindOutput(*name, cpu);
        run_bound();
        Values first = binding.GetOutputValues();
        between();
        bind_inputs();
        run_bound();
        // The second run has written over them.
        print(std::move(first));

        binding.ClearBoundInputs();
        binding.ClearBoundOutputs();
        Values places = run(length);
        bind_inputs();
        binding.BindOutput(outputs[0], places[0]);
        run_bound();
        std::cout << show(places[0]);
    }

    void step(const std::string &name, const std::string &argument) {
        int64_t number = std::atoll(argument.c_str());
        auto add_run_entry = [&] { run_options.AddConfigEntry(argument.c_str(), "0"); };
        std::map<std::string, std::function<void()>> steps = {
            {"threads", [&] { options.SetIntraOpNumThreads(number); }},
            {"level", [&] { options.SetGraphOptimizationLevel(GraphOptimizationLevel(number)); }},
            {"entry", [&] { options.AddConfigEntry(argument.c_str(), "1"); }},
            {"tune", [&] { options.DisableMemPattern().SetLogId("id").SetInterOpNumThreads(1); }},
            {"cpu", [&] { Ort::ThrowOnError(OrtSessionOptionsAppendExecutionProvider_CPU(options, 1)); }},
            {"initializer", [&] { options.AddInitializer("factor", factor); }},
            {"operators", [&] { options.Add(domain); }},
            {"profile", [&] { options.EnableProfiling("profile"); }},
            {"clone", [&] { options = options.Clone(); }},
            {"newer-option",
             [&] { call_newer<OrtSessionOptions *>(900, options, 0.5, 1, 2, 3, 4, 5, 6, 7); }},
            {"newer-session", [&] { call_newer<OrtSession *>(901, session); }},
            {"open", [&] { open({env, path.c_str(), options}); }},
            {"open-bytes",
             [&] {
                 std::ostringstream file;
                 file << std::ifstream(path).rdbuf();
                 open({env, file.str().data(), file.str().size(), options});
             }},
            {"close", [&] { session = Ort::Session(nullptr); }},
            {"describe", [&] { describe_all(); }},
            {"past-inputs", [&] { session.GetInputNameAllocated(inputs.size(), allocator); }},
            {"overridable", [&] { std::cout << session.GetOverridableInitializerCount() << '\n'; }},
            {"allocator", [&] { Ort::Allocator(session, cpu).GetAllocation(64); }},
            {"scalars-with-axis", [&] { least_rank = 1; }},
            {"run", [&] { print(run(number)); }},
            {"keep", [&] { kept = run(number); }},
            {"feed-back", [&] { kept = run(kept, inputs); }},
            {"into-kept", [&] { run_into(number, kept); }},
            {"show-kept", [&] { std::cout << show(kept[0]); }},
            {"misname", [&] { run(make_inputs(number, 0), {"nonsense"}); }},
            {"override",
             [&] {
                 Values values = make_inputs(number, 1);
                 values.push_back(Ort::Value::CreateTensor(cpu, &five, 1, nullptr, 0));
                 print(run(values, {inputs[0], "factor"}));
             }},
            {"run-entry", add_run_entry},
            {"terminate", [&] { run_options.SetTerminate(); }},
            {"resume", [&] { run_options.UnsetTerminate(); }},
            {"in-threads", [&] { run_in_threads(number); }},
#if ORT_API_VERSION >= 16
            {"async", [&] { run_async(number); }},
#endif
            {"bind", [&] { bind(number, [] {}); }},
            {"bind-with-entry", [&] { bind(2, add_run_entry); }},
            {"fork",
             [&] {
                 if (fork() == 0) {
                     print(run(number));
                     std::cout.flush();
                     _exit(0);
                 }
                 wait(nullptr);
             }},
            {"pause",
             [&] {
                 std::cout << "paused" << std::endl;
                 std::cin.get();
             }},
        };
        steps.at(name)();
    }
};

} // namespace

int main(int count, char **words) {
    Program program;
    program.path = words[1];
    for (int at = 2; at < count; at++) {
        std::string word = words[at];
        size_t colon = word.find(':');
        try {
            program.step(word.substr(0, colon), word.substr(colon + 1));
        } catch (const Ort::Exception &error) {
            std::cout << word << " failed with code " << error.GetOrtErrorCode() << '\n';
            std::cerr << error.what() << '\n';
        }
        std::cout.flush();
    }
}
