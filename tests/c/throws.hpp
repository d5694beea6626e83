// What the C++ tests share.
#undef NDEBUG
#include <cassert>
#include <string>

template <class Expected, class Body> static void throws(const char *words, Body body) {
    try {
        body();
    } catch (const Expected &error) {
        assert(std::string(error.what()).find(words) != std::string::npos);
        return;
    }
    assert(!"it threw nothing");
}
