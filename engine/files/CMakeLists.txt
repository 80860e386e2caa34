tessera_target(tessera_files LAYER SOURCES *.cpp)
