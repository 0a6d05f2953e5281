# The planner uses masks and does not link LibTorch, so this library must not depend on LibTorch.
add_library(dsv_mask STATIC mask.cc)
