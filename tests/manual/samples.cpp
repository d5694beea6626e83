// The C++ samples of docs/c.md, with the names that they assume. The argument says which to run.
#include <algorithm>
#include <functional>
#include <iostream>
#include <pillion.hpp>
#include <string>

int main(int, char **arguments) {
    if (std::string(arguments[1]) == "call") {
#include "docs/c.md#the-c-wrapper cpp"
    } else {
        auto client = pillion::connect();
#include "docs/c.md#the-c-wrapper cpp 2"
    }
}
