// The C++17 client of the pillion inference daemon: pillion.h with RAII, spans and exceptions.
//
// The conventions at the top of pillion.h hold here too, and each method is the C function of the
// same name. Objects move but do not copy; using one that was moved from throws InvalidRequest.
// Spans and string views are valid for as long as the object that gave them.
#ifndef PILLION_HPP
#define PILLION_HPP

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <limits>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>
#if __cplusplus >= 202002L
#include <ranges>
#endif

#include "pillion.h"

namespace pillion {

using Shape = std::vector<std::int64_t>;
using Seconds = std::chrono::duration<double>;

inline constexpr Seconds forever{std::numeric_limits<double>::infinity()};

class Error : public std::runtime_error {
public:
    Error(pillion_status status, const std::string &message)
        : std::runtime_error(std::string(pillion_status_name(status)) + ": " + message),
          status_(status) {}
    pillion_status status() const noexcept { return status_; }

private:
    pillion_status status_;
};

template <pillion_status Status> struct ErrorOf : Error {
    explicit ErrorOf(const std::string &message) : Error(Status, message) {}
};

using InvalidRequest = ErrorOf<PILLION_INVALID_REQUEST>;
using NotFound = ErrorOf<PILLION_NOT_FOUND>;
using Overloaded = ErrorOf<PILLION_OVERLOADED>;
using DeadlineExceeded = ErrorOf<PILLION_DEADLINE_EXCEEDED>;
using Cancelled = ErrorOf<PILLION_CANCELLED>;
using Unavailable = ErrorOf<PILLION_UNAVAILABLE>;
using PermissionDenied = ErrorOf<PILLION_PERMISSION_DENIED>;
using ModelError = ErrorOf<PILLION_MODEL_ERROR>;

// Throws what a C function's status stands for.
inline void check(pillion_status status) {
    switch (status) {
    case PILLION_OK: return;
    case PILLION_INVALID_REQUEST: throw InvalidRequest(pillion_last_error());
    case PILLION_NOT_FOUND: throw NotFound(pillion_last_error());
    case PILLION_OVERLOADED: throw Overloaded(pillion_last_error());
    case PILLION_DEADLINE_EXCEEDED: throw DeadlineExceeded(pillion_last_error());
    case PILLION_CANCELLED: throw Cancelled(pillion_last_error());
    case PILLION_UNAVAILABLE: throw Unavailable(pillion_last_error());
    case PILLION_PERMISSION_DENIED: throw PermissionDenied(pillion_last_error());
    case PILLION_MODEL_ERROR: throw ModelError(pillion_last_error());
    default: throw Error(status, pillion_last_error());
    }
}

// C++20's std::span can be made from one.
template <class T> class Span {
public:
    Span(T *data, std::size_t size) noexcept : data_(data), size_(size) {}
    T *data() const noexcept { return data_; }
    std::size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }
    T *begin() const noexcept { return data_; }
    T *end() const noexcept { return data_ + size_; }
    T &operator[](std::size_t index) const noexcept { return data_[index]; }

private:
    T *data_;
    std::size_t size_;
};

// An argument that is a C string, a std::string or nullptr.
class Text {
public:
    Text(const char *text) noexcept : text_(text) {}
    Text(const std::string &text) : text_(text.c_str()) {
        if (text.find('\0') != std::string::npos) throw InvalidRequest("text holds a NUL");
    }
    operator const char *() const noexcept { return text_; }

private:
    const char *text_;
};

// Specialise it for your own types, such as a 16-bit float.
template <class T> inline constexpr pillion_dtype dtype_of = PILLION_ANY;
template <> inline constexpr pillion_dtype dtype_of<bool> = PILLION_BOOL;
template <> inline constexpr pillion_dtype dtype_of<std::uint8_t> = PILLION_UINT8;
template <> inline constexpr pillion_dtype dtype_of<std::uint16_t> = PILLION_UINT16;
template <> inline constexpr pillion_dtype dtype_of<std::uint32_t> = PILLION_UINT32;
template <> inline constexpr pillion_dtype dtype_of<std::uint64_t> = PILLION_UINT64;
template <> inline constexpr pillion_dtype dtype_of<std::int8_t> = PILLION_INT8;
template <> inline constexpr pillion_dtype dtype_of<std::int16_t> = PILLION_INT16;
template <> inline constexpr pillion_dtype dtype_of<std::int32_t> = PILLION_INT32;
template <> inline constexpr pillion_dtype dtype_of<std::int64_t> = PILLION_INT64;
template <> inline constexpr pillion_dtype dtype_of<float> = PILLION_FLOAT32;
template <> inline constexpr pillion_dtype dtype_of<double> = PILLION_FLOAT64;

namespace detail {

template <class T> constexpr pillion_dtype element() {
    constexpr pillion_dtype dtype = dtype_of<std::remove_cv_t<T>>;
    static_assert(dtype != PILLION_ANY, "no tensor holds this type; see pillion::dtype_of");
    return dtype;
}

// Calls a C function, and gives its one output.
template <class Out, class Function, class... Arguments>
Out call(Function function, Arguments... arguments) {
    Out out{};
    check(function(arguments..., &out));
    return out;
}

template <class Raw, void (*Free)(Raw *)> class Handle {
public:
    explicit Handle(Raw *owned) noexcept : raw_(owned) {}
    // For the C functions.
    Raw *get() const noexcept { return raw_.get(); }
    Raw *release() noexcept { return raw_.release(); }

private:
    struct Deleter {
        void operator()(Raw *raw) const noexcept { Free(raw); }
    };
    std::unique_ptr<Raw, Deleter> raw_;
};

// In C, a time that has run out would mean no limit.
inline double seconds(Seconds time) { return time.count() < 0 ? 0 : time.count(); }

// Byte strings as C takes them.
struct Strings {
    Strings(const Shape &shape, const std::vector<std::string_view> &strings) {
        // A double cannot wrap round to the right count.
        double count = 1;
        for (std::int64_t length : shape) count *= static_cast<double>(length);
        if (count != static_cast<double>(strings.size())) {
            throw InvalidRequest("the shape does not hold " + std::to_string(strings.size()) +
                                 " strings");
        }
        for (std::string_view string : strings) {
            starts.push_back(string.data());
            sizes.push_back(string.size());
        }
    }
    std::vector<const char *> starts;
    std::vector<std::size_t> sizes;
};

// Runs the body of a callback, and lets no exception into the library.
template <class Body> pillion_status report(Body body) noexcept {
    try {
        body();
        return PILLION_OK;
    } catch (const Error &error) {
        // These two keep their status, whose name the caller's side puts in front again.
        bool is_kept =
            error.status() == PILLION_INVALID_REQUEST || error.status() == PILLION_MODEL_ERROR;
        const char *rest = is_kept ? std::strstr(error.what(), ": ") : nullptr;
        return pillion_fail(error.status(), rest ? rest + 2 : error.what());
    } catch (const std::exception &error) {
        return pillion_fail(PILLION_MODEL_ERROR, error.what());
    } catch (...) {
        return pillion_fail(PILLION_MODEL_ERROR, "it threw something that is no std::exception");
    }
}

} // namespace detail

class Tensor : public detail::Handle<pillion_tensor, pillion_tensor_free> {
public:
    using Handle::Handle;

    pillion_dtype dtype() const {
        pillion_dtype dtype;
        check(pillion_tensor_describe(get(), &dtype, nullptr, nullptr, nullptr));
        return dtype;
    }
    Shape shape() const {
        const std::int64_t *lengths;
        std::size_t rank;
        check(pillion_tensor_describe(get(), nullptr, &lengths, &rank, nullptr));
        return Shape(lengths, lengths + rank);
    }
    // nullptr for the host.
    const char *device() const {
        return detail::call<const char *>(pillion_tensor_describe, get(), nullptr, nullptr,
                                          nullptr);
    }
    // The address on its device.
    void *data() const {
        void *data;
        check(pillion_tensor_data(get(), &data, nullptr));
        return data;
    }
    // Throws unless its elements are T, and on the host.
    template <class T> Span<T> span() const & {
        if (device()) throw InvalidRequest("the tensor lies on a GPU; use data()");
        if (dtype() != detail::element<T>()) {
            throw InvalidRequest("asked for pillion_dtype " + std::to_string(detail::element<T>()) +
                                 ", but the tensor holds " + std::to_string(dtype()));
        }
        void *data;
        std::size_t size;
        check(pillion_tensor_data(get(), &data, &size));
        return {static_cast<T *>(data), size / sizeof(T)};
    }
    template <class T> void span() const && = delete;
    std::string_view string(std::size_t index) const & {
        const char *data;
        std::size_t size;
        check(pillion_tensor_string(get(), index, &data, &size));
        return {data, size};
    }
    void string(std::size_t) const && = delete;
    bool is_busy() const { return detail::call<bool>(pillion_tensor_is_busy, get()); }
    DLManagedTensorVersioned *to_dlpack() const {
        return detail::call<DLManagedTensorVersioned *>(pillion_tensor_to_dlpack, get());
    }
};

class Region : public detail::Handle<pillion_region, pillion_region_free> {
public:
    using Handle::Handle;

    Tensor tensor(std::size_t offset, pillion_dtype dtype, const Shape &shape) const {
        return Tensor(detail::call<pillion_tensor *>(pillion_region_tensor, get(), offset, dtype,
                                                     shape.data(), shape.size()));
    }
    template <class T> Tensor tensor(std::size_t offset, const Shape &shape) const {
        return tensor(offset, detail::element<T>(), shape);
    }
    void *data() const { return detail::call<void *>(pillion_region_data, get()); }
    void write(std::size_t offset, const void *data, std::size_t size) const {
        check(pillion_region_write(get(), offset, data, size));
    }
    void read(std::size_t offset, void *data, std::size_t size) const {
        check(pillion_region_read(get(), offset, data, size));
    }
};

struct Stats {
    std::size_t batch_size;
    std::string batch_reason;
    std::uint64_t bytes_copied;
    double queue_us;
    double compute_us;
    std::string fallback; // Empty if the model's own engine served it as planned.
    int device;           // -1 for the CPU.
    std::string replay;   // "replayed", or why not. Empty if nothing ran on a GPU.
};

// Times and bytes are sums over its runs, and the batch is the largest.
struct Step {
    std::string name;
    std::size_t runs; // 0 if it was skipped.
    Stats stats;
};

class Result : public detail::Handle<pillion_result, pillion_result_free> {
public:
    using Handle::Handle;

    template <class T> Span<const T> span(Text name) const & {
        const void *data;
        std::size_t count;
        check(pillion_result_data(get(), name, detail::element<T>(), &data, &count));
        return {static_cast<const T *>(data), count};
    }
    // The span would outlive the result. Keep the result in a variable.
    template <class T> void span(Text) const && = delete;
    Tensor tensor(Text name) const {
        return Tensor(detail::call<pillion_tensor *>(pillion_result_tensor, get(), name));
    }
    std::vector<std::string> names() const {
        std::vector<std::string> names(detail::call<std::size_t>(pillion_result_count, get()));
        for (std::size_t at = 0; at < names.size(); ++at) {
            names[at] = detail::call<const char *>(pillion_result_name, get(), at);
        }
        return names;
    }
    Stats stats() const {
        auto stat = [&](pillion_stat which) {
            return detail::call<double>(pillion_result_stat, get(), which);
        };
        const char *batch_reason, *fallback;
        check(pillion_result_reasons(get(), &batch_reason, &fallback));
        auto replay = detail::call<const char *>(pillion_result_replay, get());
        return {static_cast<std::size_t>(stat(PILLION_STAT_BATCH_SIZE)),
                batch_reason,
                static_cast<std::uint64_t>(stat(PILLION_STAT_BYTES_COPIED)),
                stat(PILLION_STAT_QUEUE_US),
                stat(PILLION_STAT_COMPUTE_US),
                fallback ? fallback : "",
                static_cast<int>(stat(PILLION_STAT_DEVICE)),
                replay ? replay : ""};
    }
    // Empty unless the model is a pipeline.
    std::vector<Step> steps() const {
        std::vector<Step> steps(detail::call<std::size_t>(pillion_result_step_count, get()));
        for (std::size_t at = 0; at < steps.size(); ++at) {
            const char *name;
            Result figures(detail::call<pillion_result *>(pillion_result_step, get(), at, &name,
                                                          &steps[at].runs));
            steps[at].name = name;
            steps[at].stats = figures.stats();
        }
        return steps;
    }
};

// Destroying it cancels the call.
class [[nodiscard]] Pending : public detail::Handle<pillion_pending, pillion_pending_free> {
public:
    using Handle::Handle;

    bool is_done() const { return detail::call<bool>(pillion_pending_is_done, get()); }
    bool wait_for(Seconds limit) const {
        return detail::call<bool>(pillion_pending_wait_for, get(), detail::seconds(limit));
    }
    Result wait() const {
        return Result(detail::call<pillion_result *>(pillion_pending_wait, get()));
    }
    void cancel() const { check(pillion_pending_cancel(get())); }
};

// A range of results that can be read once. Destroying it cancels the call.
class [[nodiscard]] Stream : public detail::Handle<pillion_stream, pillion_stream_free> {
public:
    using Handle::Handle;

    class End {};
    class Iterator {
    public:
        using value_type = Result;
        using difference_type = std::ptrdiff_t;

        explicit Iterator(const Stream &stream) : stream_(&stream), part_(stream.next()) {}
        Result &operator*() const noexcept { return *part_; }
        Iterator &operator++() {
            part_.reset(); // Its memory is free for a later part while this waits.
            part_ = stream_->next();
            return *this;
        }
        void operator++(int) { ++*this; }
        bool operator==(End) const noexcept { return !part_; }
        bool operator!=(End) const noexcept { return part_.has_value(); }

    private:
        const Stream *stream_;
        mutable std::optional<Result> part_;
    };

    Iterator begin() const { return Iterator(*this); }
    End end() const noexcept { return {}; }
    // Empty at the end.
    std::optional<Result> next() const {
        auto part = detail::call<pillion_result *>(pillion_stream_next, get());
        if (!part) return std::nullopt;
        return Result(part);
    }
    bool is_ready() const { return detail::call<bool>(pillion_stream_is_ready, get()); }
    bool wait_for(Seconds limit) const {
        return detail::call<bool>(pillion_stream_wait_for, get(), detail::seconds(limit));
    }
    void cancel() const { check(pillion_stream_cancel(get())); }
};

class Prepared : public detail::Handle<pillion_prepared, pillion_prepared_free> {
public:
    using Handle::Handle;

    Result run() const { return Result(detail::call<pillion_result *>(pillion_prepared_run, get())); }
    // For a call whose outputs all have places. It allocates nothing.
    void run_in_place() const { check(pillion_prepared_run(get(), nullptr)); }
    Pending submit() const {
        return Pending(detail::call<pillion_pending *>(pillion_prepared_submit, get()));
    }
};

class Sequence;

class Request : public detail::Handle<pillion_request, pillion_request_free> {
public:
    using Handle::Handle;

    Request &input(Text name, const Tensor &tensor) {
        return changed(pillion_request_input(get(), name, tensor.get()));
    }
    // Copies a vector, an array or a span.
    template <class Values> Request &input(Text name, const Shape &shape, const Values &values) {
        using T = std::remove_pointer_t<decltype(std::data(values))>;
        return changed(pillion_request_input_data(get(), name, detail::element<T>(), shape.data(),
                                                  shape.size(), std::data(values),
                                                  std::size(values) * sizeof(T)));
    }
    Request &output(Text name) { return changed(pillion_request_output(get(), name, nullptr)); }
    Request &output(Text name, const Tensor &place) {
        if (!place.get()) throw InvalidRequest("the output's place was moved from");
        return changed(pillion_request_output(get(), name, place.get()));
    }
    Request &timeout(Seconds limit) {
        return changed(pillion_request_timeout(get(), detail::seconds(limit)));
    }
    Request &priority(std::int32_t priority) {
        return changed(pillion_request_priority(get(), priority));
    }
    Request &latest_only(Text stream_key = "") {
        return changed(pillion_request_latest_only(get(), stream_key));
    }
    Request &output_on(Text name, Text device) {
        return changed(pillion_request_output_on(get(), name, device));
    }
    Request &after_stream(Text device, void *stream) {
        return changed(pillion_request_after_stream(get(), device, stream));
    }
    Result infer() { return Result(detail::call<pillion_result *>(pillion_request_infer, get())); }
    Pending submit() {
        return Pending(detail::call<pillion_pending *>(pillion_request_submit, get()));
    }
    Stream stream(std::size_t prefetch) {
        return Stream(detail::call<pillion_stream *>(pillion_request_stream, get(), prefetch));
    }
    Prepared prepare() {
        return Prepared(detail::call<pillion_prepared *>(pillion_request_prepare, get()));
    }
    // Its inputs are the first values of the state.
    Sequence start_sequence();

private:
    Request &changed(pillion_status status) {
        check(status);
        return *this;
    }
};

// One stream through a model that has `state`, which the daemon keeps.
class Sequence : public detail::Handle<pillion_sequence, pillion_sequence_free> {
public:
    using Handle::Handle;

    Request request() const {
        return Request(detail::call<pillion_request *>(pillion_sequence_request, get()));
    }
    void close() const { check(pillion_sequence_close(get())); }
};

inline Sequence Request::start_sequence() {
    return Sequence(detail::call<pillion_sequence *>(pillion_request_start_sequence, get()));
}

struct TensorSpec {
    std::string name;
    pillion_dtype dtype;
    std::optional<Shape> shape; // -1 marks a free axis.
};

class Model : public detail::Handle<pillion_model, pillion_model_free> {
public:
    using Handle::Handle;

    Request request() const {
        return Request(detail::call<pillion_request *>(pillion_request_new, get()));
    }
    Sequence sequence() const {
        return Sequence(detail::call<pillion_sequence *>(pillion_model_sequence, get()));
    }
    std::string name() const {
        const char *name;
        check(pillion_model_describe(get(), &name, nullptr, nullptr));
        return name;
    }
    std::string engine() const {
        const char *engine;
        check(pillion_model_describe(get(), nullptr, &engine, nullptr));
        return engine;
    }
    std::size_t max_batch() const {
        return detail::call<std::size_t>(pillion_model_describe, get(), nullptr, nullptr);
    }
    bool streams() const { return detail::call<bool>(pillion_model_streams, get()); }
    std::vector<TensorSpec> inputs() const {
        std::size_t count;
        check(pillion_model_count(get(), &count, nullptr, nullptr));
        return specs(pillion_model_input, count);
    }
    std::vector<TensorSpec> outputs() const {
        std::size_t count;
        check(pillion_model_count(get(), nullptr, &count, nullptr));
        return specs(pillion_model_output, count);
    }
    std::vector<std::string> metadata_keys() const {
        std::vector<std::string> keys(
            detail::call<std::size_t>(pillion_model_count, get(), nullptr, nullptr));
        for (std::size_t at = 0; at < keys.size(); ++at) {
            keys[at] = detail::call<const char *>(pillion_model_metadata_key, get(), at);
        }
        return keys;
    }
    std::string metadata(Text key) const {
        return detail::call<const char *>(pillion_model_metadata, get(), key);
    }

private:
    std::vector<TensorSpec> specs(decltype(pillion_model_input) describe, std::size_t count) const {
        std::vector<TensorSpec> specs(count);
        for (std::size_t at = 0; at < count; ++at) {
            const char *name;
            const std::int64_t *lengths;
            std::size_t rank;
            check(describe(get(), at, &name, &specs[at].dtype, &lengths, &rank));
            specs[at].name = name;
            if (lengths) specs[at].shape.emplace(lengths, lengths + rank);
        }
        return specs;
    }
};

class Offer : public detail::Handle<pillion_offer, pillion_offer_free> {
public:
    using Handle::Handle;
    Offer() : Handle(detail::call<pillion_offer *>(pillion_offer_new)) {}

    Offer &input(Text name, pillion_dtype dtype, const Shape &shape) {
        return changed(pillion_offer_input(get(), name, dtype, shape.data(), shape.size()));
    }
    template <class T> Offer &input(Text name, const Shape &shape) {
        return input(name, detail::element<T>(), shape);
    }
    Offer &output(Text name, pillion_dtype dtype, const Shape &shape) {
        return changed(pillion_offer_output(get(), name, dtype, shape.data(), shape.size()));
    }
    template <class T> Offer &output(Text name, const Shape &shape) {
        return output(name, detail::element<T>(), shape);
    }
    Offer &settings(Text settings) { return changed(pillion_offer_settings(get(), settings)); }
    Offer &device(Text device) { return changed(pillion_offer_device(get(), device)); }
    Offer &streams(bool streams = true) { return changed(pillion_offer_streams(get(), streams)); }

private:
    Offer &changed(pillion_status status) {
        check(status);
        return *this;
    }
};

// Lent to a provider's function. It and all that it gives last until that returns.
class Batch {
public:
    explicit Batch(pillion_batch *lent) noexcept : raw_(lent) {}
    Batch(const Batch &) = delete;
    Batch &operator=(const Batch &) = delete;
    pillion_batch *get() const noexcept { return raw_; }

    Shape shape(Text name) const {
        const std::int64_t *lengths;
        std::size_t rank;
        check(pillion_batch_describe(get(), name, nullptr, &lengths, &rank, nullptr));
        return Shape(lengths, lengths + rank);
    }
    // The address on its device.
    template <class T> const T *data(Text name) const {
        const void *data;
        check(pillion_batch_data(get(), name, detail::element<T>(), &data, nullptr));
        return static_cast<const T *>(data);
    }
    // Throws unless its elements are T, and on the host.
    template <class T> Span<const T> span(Text name) const {
        if (detail::call<bool>(pillion_batch_describe, get(), name, nullptr, nullptr, nullptr)) {
            throw ModelError("the input lies on a GPU; use data()");
        }
        const void *data;
        std::size_t count;
        check(pillion_batch_data(get(), name, detail::element<T>(), &data, &count));
        return {static_cast<const T *>(data), count};
    }
    std::string_view string(Text name, std::size_t index) const {
        const char *data;
        std::size_t size;
        check(pillion_batch_string(get(), name, index, &data, &size));
        return {data, size};
    }

    template <class T> Span<T> output(Text name, const Shape &shape) const {
        T *data = add<T>(pillion_batch_output, name, shape);
        std::size_t count = 1;
        for (std::int64_t length : shape) count *= static_cast<std::size_t>(length);
        return {data, count};
    }
    template <class T> T *output_on_device(Text name, const Shape &shape) const {
        return add<T>(pillion_batch_output_on_device, name, shape);
    }
    void output_strings(Text name, const Shape &shape,
                        const std::vector<std::string_view> &strings) const {
        detail::Strings split(shape, strings);
        check(pillion_batch_output_strings(get(), name, shape.data(), shape.size(),
                                           split.starts.data(), split.sizes.data()));
    }

private:
    template <class T>
    T *add(decltype(pillion_batch_output) function, Text name, const Shape &shape) const {
        return static_cast<T *>(detail::call<void *>(function, get(), name, detail::element<T>(),
                                                     shape.data(), shape.size()));
    }

    pillion_batch *raw_;
};

// An exception from one of its functions fails the request: as InvalidRequest if it is one, and
// else as ModelError.
class [[nodiscard]] Provider : public detail::Handle<pillion_provider, pillion_provider_free> {
public:
    using Handle::Handle;

    // Calls `function(Batch &)` for each batch, until stop().
    template <class Function> void serve(Function function) const {
        auto run = [](void *user, pillion_batch *lent) {
            Batch batch(lent);
            return detail::report([&] { (*static_cast<Function *>(user))(batch); });
        };
        check(pillion_provider_serve(get(), run, &function));
    }
    // `open(Batch &)` gets a request's inputs, and gives its generator, a `bool(Batch &)`. That
    // writes one part and gives true, or gives false at the end. It is destroyed however its stream
    // ends.
    template <class Open> void serve_streams(Open open) const {
        using Generator = std::decay_t<std::invoke_result_t<Open &, Batch &>>;
        auto start = [](void *user, pillion_batch *lent, void **state) {
            Batch batch(lent);
            Open &open = *static_cast<Open *>(user);
            return detail::report([&] { *state = new Generator(open(batch)); });
        };
        auto next = [](void *state, pillion_batch *lent, bool *has_ended) {
            Batch batch(lent);
            return detail::report([&] { *has_ended = !(*static_cast<Generator *>(state))(batch); });
        };
        auto close = [](void *state) {
            detail::report([&] { delete static_cast<Generator *>(state); });
        };
        check(pillion_provider_serve_streams(get(), start, next, close, &open));
    }
    // Safe in a signal handler, and so does nothing if this was moved from.
    void stop() const noexcept { pillion_provider_stop(get()); }
};

class Client : public detail::Handle<pillion_client, pillion_client_free> {
public:
    using Handle::Handle;

    Model model(Text name) const {
        return Model(detail::call<pillion_model *>(pillion_client_model, get(), name));
    }
    Model load(Text path, Text name = nullptr, Text settings = nullptr) const {
        return Model(
            detail::call<pillion_model *>(pillion_client_load, get(), path, name, settings));
    }
    Model load_pipeline(Text name, Text definition) const {
        return make<Model>(pillion_client_load_pipeline, name, definition);
    }
    Provider provide(Text name, const Offer &offer) const {
        return make<Provider>(pillion_client_provide, name, offer.get());
    }
    void unload(Text name) const { check(pillion_client_unload(get(), name)); }
    std::string status() const {
        std::unique_ptr<char, void (*)(char *)> json(
            detail::call<char *>(pillion_client_status, get()), pillion_string_free);
        return json.get();
    }
    int poll_fd() const { return detail::call<int>(pillion_client_poll_fd, get()); }
    void progress() const { check(pillion_client_progress(get())); }
    void close() const { check(pillion_client_close(get())); }

    Tensor tensor(pillion_dtype dtype, const Shape &shape) const {
        return make<Tensor>(pillion_tensor_new, dtype, shape.data(), shape.size());
    }
    template <class T> Tensor tensor(const Shape &shape) const {
        return tensor(detail::element<T>(), shape);
    }
    Tensor tensor_from_strings(const Shape &shape,
                               const std::vector<std::string_view> &strings) const {
        detail::Strings split(shape, strings);
        return make<Tensor>(pillion_tensor_from_strings, shape.data(), shape.size(),
                            split.starts.data(), split.sizes.data());
    }
    Tensor tensor_from_dlpack(DLManagedTensorVersioned *managed) const {
        return make<Tensor>(pillion_tensor_from_dlpack, managed);
    }

    Region region(Text device, std::size_t size) const {
        return make<Region>(pillion_region_new, device, size);
    }
    Region region_from_fd(int fd, std::size_t offset, std::size_t size) const {
        return make<Region>(pillion_region_from_fd, fd, offset, size);
    }
    Region region_from_name(Text name, std::size_t offset, std::size_t size) const {
        return make<Region>(pillion_region_from_name, name, offset, size);
    }
    Region region_from_pointer(Text device, void *pointer, std::size_t size) const {
        return make<Region>(pillion_region_from_pointer, device, pointer, size);
    }
    Region region_from_ipc_handle(Text device, const void *handle, std::size_t offset,
                                  std::size_t size) const {
        return make<Region>(pillion_region_from_ipc_handle, device, handle, offset, size);
    }
    Region region_from_device_fd(Text device, int fd, std::size_t allocation_size,
                                 std::size_t offset, std::size_t size) const {
        return make<Region>(pillion_region_from_device_fd, device, fd, allocation_size, offset,
                            size);
    }

private:
    template <class Made, class Function, class... Arguments>
    Made make(Function function, Arguments... arguments) const {
        using Raw = decltype(std::declval<Made>().get());
        return Made(detail::call<Raw>(function, get(), arguments...));
    }
};

// `timeout` is how long to wait for a daemon that has not started yet.
inline Client connect(Text socket = nullptr, Text name = nullptr, Seconds timeout = Seconds(0)) {
    detail::Handle<pillion_connect_options, pillion_connect_options_free> options(
        detail::call<pillion_connect_options *>(pillion_connect_options_new));
    if (socket) check(pillion_connect_options_socket(options.get(), socket));
    if (name) check(pillion_connect_options_name(options.get(), name));
    check(pillion_connect_options_timeout(options.get(), detail::seconds(timeout)));
    return Client(detail::call<pillion_client *>(pillion_connect, options.get()));
}

} // namespace pillion

#if __cplusplus >= 202002L
template <class T> inline constexpr bool std::ranges::enable_borrowed_range<pillion::Span<T>> = true;
#endif

#endif
