# The libraries that Headrace is built with. One that is not installed is unpacked from this system's
# package into the build folder.

include("${CMAKE_CURRENT_LIST_DIR}/fetch.cmake")

find_package(Threads REQUIRED)

# Defines the interface library `target` with the folder of `header`, which `package` supplies.
function(headrace_find_headers target header package minimum)
  string(REGEX REPLACE "^.*::|^headrace_" "" name ${target})
  string(TOUPPER "HEADRACE_${name}_INCLUDE" variable)
  find_path(${variable} ${header})
  if(NOT ${variable})
    headrace_fetch(folder ${package} ${minimum})
    find_path(${variable} ${header} REQUIRED NO_DEFAULT_PATH
              PATHS "${folder}/include" "${folder}/include/${CMAKE_LIBRARY_ARCHITECTURE}")
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE "${${variable}}")
endfunction()

if(HEADRACE_BUILD_COMMAND AND NOT TARGET CLI11::CLI11)
  headrace_find_headers(CLI11::CLI11 CLI/CLI.hpp libcli11-dev 2)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  headrace_find_headers(nlohmann_json::nlohmann_json nlohmann/json.hpp nlohmann-json3-dev 3.9)
endif()

# libcurl itself is loaded at run time.
headrace_find_headers(headrace_curl curl/curl.h libcurl4-openssl-dev 7.61)

# fmt is static, so that one build runs on machines that lack it.
headrace_find_headers(headrace_fmt_headers fmt/core.h libfmt-dev 8)
add_library(headrace_fmt STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt.cpp")
target_link_libraries(headrace_fmt PUBLIC headrace_fmt_headers)
# From fmt 12.2 on, <fmt/core.h> has no fmt::format without this.
target_compile_definitions(headrace_fmt PUBLIC FMT_DEPRECATED_HEAVY_CORE)

# zlib is shared, since a packaged libz.a cannot go into a shared module. apt itself needs libz.so.1.
headrace_find_headers(headrace_zlib zlib.h zlib1g-dev 1.2)
find_library(HEADRACE_ZLIB_LIBRARY REQUIRED NAMES libz.so libz.so.1
             HINTS "${HEADRACE_ZLIB_INCLUDE}/../lib")
target_link_libraries(headrace_zlib INTERFACE "${HEADRACE_ZLIB_LIBRARY}")

# liburing is static where possible, so that one build runs on machines that lack it.
headrace_find_headers(headrace_uring liburing.h liburing-dev 2)
find_library(HEADRACE_URING_LIBRARY REQUIRED NAMES liburing.a uring
             HINTS "${HEADRACE_URING_INCLUDE}/../lib"
             PATH_SUFFIXES "${CMAKE_LIBRARY_ARCHITECTURE}")
target_link_libraries(headrace_uring INTERFACE "${HEADRACE_URING_LIBRARY}")
target_link_options(headrace_uring INTERFACE LINKER:--exclude-libs,liburing.a)
