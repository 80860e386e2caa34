tessera_target(tessera_config LAYER SOURCES *.cpp LINK tessera_files tessera_kernels)
