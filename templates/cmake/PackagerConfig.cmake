# packager_add_model(NAME MODEL file.onnx [TARGET target] [TUNING_LOG file...]
#                    [STATIC] [EMBED_PARAMS] [FLAGS flag...])
#
# Compiles the model as part of the build, and defines NAME::NAME and NAME_PARAMS.

if(CMAKE_VERSION VERSION_LESS 3.20)
  set(Packager_FOUND FALSE)
  set(Packager_NOT_FOUND_MESSAGE "packager_add_model needs CMake 3.20: pip install cmake")
  return()
endif()

# This file is in PREFIX/share/cmake/Packager, and in the package under PREFIX/lib.
find_program(Packager_EXECUTABLE packager NO_CMAKE_FIND_ROOT_PATH
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../../../../bin"
  DOC "The packager command")
if(NOT Packager_EXECUTABLE)
  set(Packager_FOUND FALSE)
  set(Packager_NOT_FOUND_MESSAGE
    "cannot find the packager command: put it on PATH, or set Packager_EXECUTABLE")
  return()
endif()

cmake_policy(PUSH)
cmake_policy(VERSION 3.20)

include("${CMAKE_CURRENT_LIST_DIR}/install_model.cmake")

function(_packager_cross_target result)
  string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
  if(processor MATCHES "^(aarch64|arm64)$")
    set(${result} aarch64 PARENT_SCOPE)
  elseif(processor MATCHES "^arm(v7.*|v8l|hf)?$")
    set(${result} armv7 PARENT_SCOPE)
  elseif(processor MATCHES "^(x86_64|amd64)$")
    set(${result} x86-64 PARENT_SCOPE)
  else()
    message(FATAL_ERROR "packager_add_model knows no target for the processor '${processor}': "
      "give TARGET one that `packager targets` lists")
  endif()
endfunction()

function(packager_add_model name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "STATIC;EMBED_PARAMS" "MODEL;TARGET" "TUNING_LOG;FLAGS")
  if(NOT DEFINED arg_MODEL OR DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: packager_add_model(NAME MODEL file.onnx [TARGET target] "
      "[TUNING_LOG file...] [STATIC] [EMBED_PARAMS] [FLAGS flag...])")
  endif()
  if(TARGET ${name}::${name} OR TARGET ${name}::static)
    message(FATAL_ERROR "two models are called ${name}: give each its own NAME in "
      "packager_add_model, which is its --name")
  endif()
  get_filename_component(model "${arg_MODEL}" ABSOLUTE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}.bundle")
  set(flags "")
  set(logs "")

  if(NOT DEFINED arg_TARGET AND CMAKE_CROSSCOMPILING)
    _packager_cross_target(arg_TARGET)
  endif()
  if(DEFINED arg_TARGET)
    list(APPEND flags --target "${arg_TARGET}")
  endif()
  foreach(log IN LISTS arg_TUNING_LOG)
    get_filename_component(log "${log}" ABSOLUTE)
    list(APPEND logs "${log}")
    list(APPEND flags --tuning-log "${log}")
  endforeach()
  string(REGEX MATCHALL "--tuning-log[=;][^;]+" other_logs "${arg_FLAGS}")
  string(REGEX REPLACE "--tuning-log[=;]" "" other_logs "${other_logs}")
  foreach(log IN LISTS other_logs)
    get_filename_component(log "${log}" ABSOLUTE)
    list(APPEND logs "${log}")
  endforeach()
  if(arg_EMBED_PARAMS)
    list(APPEND flags --embed-params)
  endif()

  if(arg_STATIC)
    list(APPEND flags --static)
    set(library "${folder}/lib${name}.a")
    add_library(${name}::${name} STATIC IMPORTED GLOBAL)
    set_property(TARGET ${name}::${name} PROPERTY INTERFACE_LINK_LIBRARIES -lpthread -ldl -lm)
  else()
    set(library "${folder}/lib${name}.so")
    add_library(${name}::${name} SHARED IMPORTED GLOBAL)
    set_property(TARGET ${name}::${name} PROPERTY IMPORTED_SONAME "lib${name}.so")
  endif()
  file(MAKE_DIRECTORY "${folder}") # CMake wants an include folder to exist already
  set_target_properties(${name}::${name} PROPERTIES PACKAGER_NAME ${name}
    IMPORTED_LOCATION "${library}" INTERFACE_INCLUDE_DIRECTORIES "${folder}")
  if(NOT arg_EMBED_PARAMS AND NOT "--embed-params" IN_LIST arg_FLAGS)
    set_property(TARGET ${name}::${name} PROPERTY PACKAGER_PARAMS "${folder}/params.bin")
  endif()

  # A build that changes nothing touches none of its files, so a stamp records that it ran.
  set(stamp "${folder}/cmake.stamp")
  set(byproducts "${library}" "${folder}/${name}.h" "${folder}/${name}.hpp" "${folder}/params.bin")
  set(watched "")
  if(CMAKE_GENERATOR MATCHES "Makefiles") # Ninja notices a missing byproduct by itself
    set(watched "${byproducts}")
  endif()
  add_custom_command(
    OUTPUT "${stamp}"
    BYPRODUCTS ${byproducts}
    COMMAND "${Packager_EXECUTABLE}" build "${model}" ${flags} ${arg_FLAGS}
      -o "${folder}" --name ${name}
    COMMAND "${CMAKE_COMMAND}" "-DMODEL=${model}" "-DBUNDLE=${folder}" "-DSTAMP=${stamp}"
      "-DWATCHED=${watched}" -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/record_build.cmake"
    DEPENDS "${model}" ${logs} "${Packager_EXECUTABLE}"
    DEPFILE "${stamp}.d"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Compiling the model ${name}"
    VERBATIM)
  add_custom_target(${name}_bundle DEPENDS "${stamp}")
  add_dependencies(${name}::${name} ${name}_bundle)
  set(${name}_PARAMS "${folder}/params.bin" PARENT_SCOPE)
endfunction()

cmake_policy(POP)
