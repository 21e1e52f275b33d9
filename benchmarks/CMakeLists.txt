add_executable(headrace_benchmark_worker native/baselines.cpp native/coder.cpp
               native/worker.cpp)
target_link_libraries(headrace_benchmark_worker PRIVATE headrace_bench)

add_executable(headrace_benchmark_counters native/counters.cpp)
target_link_libraries(headrace_benchmark_counters PRIVATE headrace_verify)

add_executable(headrace_benchmark_languages native/languages/from_c.c
               native/languages/main.cpp)
target_link_libraries(headrace_benchmark_languages PRIVATE headrace::shared ${CMAKE_DL_LIBS})

add_custom_target(headrace_benchmarks)
add_dependencies(headrace_benchmarks headrace_benchmark_counters headrace_benchmark_languages
                 headrace_benchmark_worker)
