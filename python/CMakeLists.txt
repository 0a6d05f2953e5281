# Lays the package out under lib/dsv/python, where the programs look for their helpers.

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

add_custom_target(dsv_python ALL DEPENDS ${copies})
