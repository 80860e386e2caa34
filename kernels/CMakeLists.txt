tessera_target(tessera_kernels LAYER SOURCES *.cpp)
