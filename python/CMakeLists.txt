add_library(dsv_binding SHARED binding.cc key_cache_binding.cc)
target_link_libraries(dsv_binding PRIVATE dsv_attention)
dsv_use_libtorch(dsv_binding)

# The package is laid out under lib/dsv/python, where the programs look for their helpers.
set(package_root "${DSV_PRIVATE_DIR}/python")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
     dsv/*.py dsv/py.typed)
foreach(source IN LISTS sources)
  add_custom_command(OUTPUT "${package_root}/${source}"
    COMMAND "${CMAKE_COMMAND}" -E copy "${CMAKE_CURRENT_SOURCE_DIR}/${source}"
            "${package_root}/${source}"
    DEPENDS "${source}" COMMENT "Copying ${source}")
  list(APPEND copies "${package_root}/${source}")
endforeach()

# The protobuf messages are generated as the package dsv.v1, with type stubs.
set(proto_root "${PROJECT_SOURCE_DIR}/proto")
file(GLOB protos CONFIGURE_DEPENDS "${proto_root}/dsv/v1/*.proto")
list(FILTER protos EXCLUDE REGEX "worker_service\\.proto$")
list(TRANSFORM protos REPLACE "^.*/([^/]*)\\.proto$" "${package_root}/dsv/v1/\\1_pb2.py"
     OUTPUT_VARIABLE messages)
file(MAKE_DIRECTORY "${package_root}")
if(SKBUILD)
  dsv_find_python_package(grpc_tools grpc_tools OPTIONAL)
  if(grpc_tools)
    set(protoc "${DSV_PYTHON}" -m grpc_tools.protoc)
  endif()
else()
  set(protoc protobuf::protoc)
endif()
if(protoc)
  add_custom_command(OUTPUT ${messages}
    COMMAND ${protoc} "-I${proto_root}" "--python_out=${package_root}"
            "--pyi_out=${package_root}" ${protos}
    DEPENDS ${protos} COMMENT "Generating dsv.v1")
else()
  message(WARNING "grpcio-tools is not installed, so the package will have no dsv.Client")
  set(messages "")
endif()

add_custom_target(dsv_python ALL DEPENDS ${copies} ${messages})

if(SKBUILD)
  # Importing PyTorch has already loaded its own libraries and CUDA's, so they need no RPATH.
  set(libraries dsv_kernels dsv_binding)
  set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${libraries} LIBRARY DESTINATION dsv/lib)
  install(FILES "${DSV_PRIVATE_DIR}/torch-version" DESTINATION dsv/lib)
  install(DIRECTORY "${package_root}/dsv/v1" DESTINATION dsv OPTIONAL)
endif()
