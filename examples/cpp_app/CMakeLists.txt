cmake_minimum_required(VERSION 3.20)
project(classify CXX)

find_package(Packager 0.3 REQUIRED NO_CMAKE_FIND_ROOT_PATH) # a host tool, also in a cross build
packager_add_model(digits MODEL ../digits/digits.onnx STATIC EMBED_PARAMS)

add_executable(classify classify.cpp)
target_compile_features(classify PRIVATE cxx_std_17)
target_link_libraries(classify PRIVATE digits::digits)
