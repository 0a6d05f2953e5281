add_subdirectory(daemon)

find_package(ZLIB REQUIRED)

# One library of the trainer, from a folder; further arguments are the libraries that it uses.
function(dsv_trainer_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/(main|rendezvous)\\.cc$")
  add_library(dsv_${folder} STATIC ${sources})
  dsv_use_libtorch(dsv_${folder})
  target_link_libraries(dsv_${folder} PUBLIC ${ARGN})
endfunction()

dsv_trainer_library(io dsv_model_descriptions)
target_link_libraries(dsv_io PRIVATE ZLIB::ZLIB)
add_library(dsv_rendezvous STATIC engine/rendezvous.cc)
dsv_use_libtorch(dsv_rendezvous)
target_link_libraries(dsv_rendezvous PUBLIC dsv_attention)
dsv_trainer_library(engine dsv_io dsv_rendezvous dsv_models dsv_planner)
dsv_trainer_library(data dsv_engine)
target_link_libraries(dsv_data PRIVATE crypto)
dsv_trainer_library(checkpoint dsv_engine)
dsv_trainer_library(sample dsv_data)
dsv_trainer_library(train dsv_checkpoint dsv_sample)
dsv_trainer_library(commands dsv_train)

# Without the precompiled header: main.cc only parses the command line.
add_executable(dsv-trainer commands/main.cc)
target_link_libraries(dsv-trainer PRIVATE dsv_commands CLI11::CLI11)
