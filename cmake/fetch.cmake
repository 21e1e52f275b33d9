# Gets a library that is not installed into the build folder, without root.

# Unpacks this system's own package, if apt has it in the minimum version, and moves its usr/ to
# `folder`. Leaves `folder` missing otherwise.
function(headrace_fetch_with_apt folder package minimum)
  find_program(HEADRACE_APT_GET apt-get)
  if(NOT HEADRACE_APT_GET)
    return()
  endif()
  set(scratch "${folder}.partial")
  set(quietly WORKING_DIRECTORY "${scratch}" TIMEOUT 300 OUTPUT_QUIET ERROR_QUIET)
  execute_process(COMMAND "${HEADRACE_APT_GET}" download ${package} ${quietly}
                  RESULT_VARIABLE failed)
  if(failed)
    # The system's package lists are empty or stale, and only root may refresh them.
    cmake_path(REPLACE_FILENAME folder apt OUTPUT_VARIABLE state)
    file(MAKE_DIRECTORY "${state}/lists/partial")
    file(WRITE "${state}/apt.conf"
         "Dir::State::Lists \"${state}/lists\";\n"
         "Dir::Cache \"${state}\";\n"
         "Acquire::Languages none;\n"
         "#clear APT::Update;\n") # Its hooks write to the system.
    set(private_apt "${HEADRACE_APT_GET}" -c "${state}/apt.conf")
    execute_process(COMMAND ${private_apt} update ${quietly})
    execute_process(COMMAND ${private_apt} download ${package} ${quietly} RESULT_VARIABLE failed)
  endif()
  if(failed)
    return()
  endif()

  file(GLOB archive "${scratch}/*.deb")
  execute_process(COMMAND dpkg-deb --field "${archive}" Version OUTPUT_VARIABLE version)
  string(REGEX REPLACE "^[0-9]+:|\n" "" version "${version}")
  execute_process(COMMAND dpkg-deb --extract "${archive}" . ${quietly} RESULT_VARIABLE failed)
  if(NOT failed AND version VERSION_GREATER_EQUAL minimum)
    file(RENAME "${scratch}/usr" "${folder}")
    message(STATUS "Fetched ${package} ${version} with apt into ${folder}")
  endif()
endfunction()

# Sets `variable` to a folder that holds the package's usr/. A build folder fetches each once.
function(headrace_fetch variable package minimum)
  set(folder "${PROJECT_BINARY_DIR}/dependencies/${package}")
  if(NOT EXISTS "${folder}")
    file(REMOVE_RECURSE "${folder}.partial")
    file(MAKE_DIRECTORY "${folder}.partial")
    headrace_fetch_with_apt("${folder}" ${package} ${minimum})
    file(REMOVE_RECURSE "${folder}.partial")
  endif()
  if(NOT EXISTS "${folder}")
    message(FATAL_ERROR "Please install ${package} (by its Debian name), ${minimum} or later. "
                        "apt is missing or did not supply it. On Fedora and RHEL, the libraries are:\n"
                        "  sudo dnf install cli11-devel fmt-devel json-devel libcurl-devel "
                        "liburing-devel python3-devel zlib-devel")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `variable` to a folder that holds the Python packages of a list of requirements.
function(headrace_fetch_with_pip variable name requirements)
  set(folder "${PROJECT_BINARY_DIR}/dependencies/${name}")
  set(${variable} "${folder}" PARENT_SCOPE)
  if(EXISTS "${folder}")
    return()
  endif()
  message(STATUS "Fetching the packages of ${requirements} into ${folder}")
  file(REMOVE_RECURSE "${folder}.partial")
  execute_process(COMMAND python3 -m pip install --quiet --no-deps --target "${folder}.partial"
                          --requirement "${requirements}"
                  RESULT_VARIABLE failed ERROR_VARIABLE reason)
  if(failed)
    message(FATAL_ERROR "pip could not fetch the packages of ${requirements}. If pip is missing, "
                        "install it with `sudo apt-get install python3-pip`. Or put a folder with "
                        "those packages on CMAKE_PREFIX_PATH. It ended with: ${failed}\n${reason}")
  endif()
  file(RENAME "${folder}.partial" "${folder}")
endfunction()
