# The libraries that Headrace is built with. scripts/setup installs them.

find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

# Statically where possible, so that one build runs on machines that lack it.
find_path(HEADRACE_URING_INCLUDE liburing.h REQUIRED)
find_library(HEADRACE_URING_LIBRARY NAMES liburing.a uring REQUIRED)
add_library(headrace_uring INTERFACE)
target_include_directories(headrace_uring SYSTEM INTERFACE "${HEADRACE_URING_INCLUDE}")
target_link_libraries(headrace_uring INTERFACE "${HEADRACE_URING_LIBRARY}")

find_package(ZLIB REQUIRED)
add_library(headrace_zlib INTERFACE)
target_link_libraries(headrace_zlib INTERFACE ZLIB::ZLIB)

add_library(headrace_fmt STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt.cpp")
target_include_directories(headrace_fmt SYSTEM
                           PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
