add_subdirectory(sparsity)
