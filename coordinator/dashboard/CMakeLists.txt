find_file(DSV_CHART_JS chart.min.js PATHS /usr/share/javascript/chart.js REQUIRED
  DOC "Chart.js 3 or later, which the dashboard embeds")
file(GLOB assets CONFIGURE_DEPENDS web/*)
list(APPEND assets "${DSV_CHART_JS}")
add_custom_command(OUTPUT assets.cc
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${assets}" -DOUTPUT=assets.cc
          -P "${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake"
  DEPENDS ${assets} embed.cmake VERBATIM)

add_library(dsv_dashboard STATIC dashboard.cc run_routes.cc "${CMAKE_CURRENT_BINARY_DIR}/assets.cc")
target_link_libraries(dsv_dashboard PUBLIC dsv_common dsv_rpc
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::httplib)
