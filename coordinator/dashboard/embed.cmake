# Writes the definition of FindAsset. Usage: cmake -DFILES=a;b -DOUTPUT=assets.cc -P embed.cmake

set(cases "")
foreach(file IN LISTS FILES)
  get_filename_component(name "${file}" NAME)
  file(SIZE "${file}" size)
  file(READ "${file}" bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND cases "  if (name == \"${name}\") return std::string_view(\"${bytes}\", ${size});\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"coordinator/dashboard/dashboard.h\"

std::optional<std::string_view> dsv::dashboard::FindAsset(std::string_view name) {
${cases}  return std::nullopt;
}
")
