cmake_minimum_required(VERSION 3.16)
project(examples CXX)

find_package(pillion 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(cameras cameras.cpp)
target_compile_features(cameras PRIVATE cxx_std_17)
target_link_libraries(cameras PRIVATE pillion::pillion)

add_executable(source source.cpp)
target_compile_features(source PRIVATE cxx_std_17)
target_link_libraries(source PRIVATE pillion::pillion Threads::Threads)
