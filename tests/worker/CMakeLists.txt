add_subdirectory(daemon)
add_subdirectory(data)
add_subdirectory(engine)
