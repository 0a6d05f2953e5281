add_subdirectory(layout)
add_subdirectory(sparsity)

# The ranks meet as a job's do.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(attention_test SOURCES ${sources} LIBRARIES dsv_attention dsv_rendezvous LIBTORCH)
