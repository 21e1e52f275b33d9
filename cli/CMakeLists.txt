add_executable(headrace_cli bench.cpp engine_arguments.cpp inspect.cpp load.cpp main.cpp
                            output.cpp status_line.cpp)
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
target_compile_definitions(headrace_cli PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
target_link_libraries(headrace_cli PRIVATE headrace_bench CLI11::CLI11 nlohmann_json::nlohmann_json)
