# For scripts/setup: puts the schema from this system's cloud-init package into FOLDER, without root.
cmake_minimum_required(VERSION 3.22)
include("${CMAKE_CURRENT_LIST_DIR}/fetch.cmake")

set(PROJECT_BINARY_DIR "${FOLDER}")
headrace_fetch(folder cloud-init 22.4)
file(GLOB_RECURSE schema "${folder}/schema-cloud-config-v1.json")
file(COPY ${schema} DESTINATION "${FOLDER}")
