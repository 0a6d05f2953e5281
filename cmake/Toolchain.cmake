# Compiler settings and output folders. The build folder is laid out as an installation is, so
# programs find their libraries and Python the same way in both.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The time goes into kernels and libraries; higher levels mostly lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
include_directories("${PROJECT_SOURCE_DIR}")

set(DSV_PRIVATE_DIR "${PROJECT_BINARY_DIR}/lib/dsv")
file(MAKE_DIRECTORY "${DSV_PRIVATE_DIR}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${DSV_PRIVATE_DIR}")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# As seen from bin/, and from lib/dsv itself.
set(CMAKE_INSTALL_RPATH
  "$ORIGIN/../lib/dsv" "$ORIGIN/../lib/dsv/libtorch/lib" "$ORIGIN" "$ORIGIN/libtorch/lib")

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let every checkout share one cache; the sloppiness admits precompiled headers.
  set(DSV_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_INODECACHE=1 CCACHE_NOHASHDIR=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "${CCACHE}")
  set(CMAKE_CXX_COMPILER_LAUNCHER ${DSV_LAUNCHER})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${DSV_LAUNCHER})
endif()

find_program(MOLD mold)
if(MOLD)
  add_link_options("$<$<LINK_LANGUAGE:CXX>:-fuse-ld=mold>")
endif()
add_link_options("$<$<LINK_LANGUAGE:CXX>:LINKER:--as-needed>")
