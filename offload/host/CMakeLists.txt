find_path(TESSERA_URING_INCLUDE_DIR liburing.h REQUIRED)
find_library(TESSERA_URING_LIBRARY uring REQUIRED)

tessera_target(tessera_host LAYER SOURCES *.cpp LINK Threads::Threads ${TESSERA_URING_LIBRARY})
target_include_directories(tessera_host SYSTEM PRIVATE ${TESSERA_URING_INCLUDE_DIR})
