add_executable(fake_trainer ../support/fake_trainer.cc)
target_link_libraries(fake_trainer PRIVATE dsv_common Threads::Threads)
