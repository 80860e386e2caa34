tessera_test(files_test SOURCES *.cpp LINK tessera_files)
