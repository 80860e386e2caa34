add_subdirectory(host)
tessera_target(tessera_offload LAYER PCH core SOURCES *.cpp
               LINK tessera_host tessera_kernels Threads::Threads)
