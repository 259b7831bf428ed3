# Run after each build of a model. Writes STAMP, and a depfile that names the files with MODEL's
# external weights, which only the build knows, and those in WATCHED.

cmake_minimum_required(VERSION 3.20)

function(append_path text path)
  string(REGEX REPLACE "([ #])" "\\\\\\1" path "${path}")
  string(REPLACE "$" "$$" path "${path}")
  set(${text} "${${text}}${path}" PARENT_SCOPE)
endfunction()

file(READ "${BUNDLE}/graph.json" graph)
# Only this line of the build record, so that CMake never parses the model's names or values.
string(REGEX MATCH "\n    \"model\": ({[^\n]*})" line "${graph}")
string(JSON files GET "${CMAKE_MATCH_1}" data_files)
string(JSON count LENGTH "${files}")
get_filename_component(folder "${MODEL}" DIRECTORY)

string(ASCII 128 45 255 beyond_ascii) # a range of bytes

set(rule "")
append_path(rule "${STAMP}")
string(APPEND rule ": ")
append_path(rule "${MODEL}")
while(count GREATER 0)
  math(EXPR count "${count} - 1")
  string(JSON location MEMBER "${files}" ${count})
  string(APPEND rule " ")
  # The model chose this name, and CMake would hand make a ";" or ":" in it as syntax. A file
  # that never exists has packager check the model at every build instead.
  if(location MATCHES "[^-A-Za-z0-9_.,+@ #/()${beyond_ascii}]|[)]$")
    append_path(rule "${STAMP}.always")
  else()
    append_path(rule "${folder}/${location}")
  endif()
endwhile()
foreach(path IN LISTS WATCHED)
  string(APPEND rule " ")
  append_path(rule "${path}")
endforeach()
file(WRITE "${STAMP}.d" "${rule}\n")
file(TOUCH "${STAMP}")
