cmake_minimum_required(VERSION 3.16)
project(cameras CXX)

find_package(pillion 0.1 REQUIRED)

add_executable(cameras cameras.cpp)
target_compile_features(cameras PRIVATE cxx_std_17)
target_link_libraries(cameras PRIVATE pillion::pillion)
