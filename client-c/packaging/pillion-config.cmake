# Gives the targets pillion::pillion and pillion::static. Paths are relative, so the tree can move.
if(TARGET pillion::pillion)
  return()
endif()

get_filename_component(_pillion_lib "${CMAKE_CURRENT_LIST_DIR}/../.." REALPATH)
get_filename_component(_pillion_include "${_pillion_lib}/@LIB_TO_INCLUDE@" ABSOLUTE)

add_library(pillion::pillion SHARED IMPORTED)
set_target_properties(pillion::pillion PROPERTIES
  IMPORTED_LOCATION "${_pillion_lib}/@SONAME@"
  IMPORTED_SONAME "@SONAME@"
  INTERFACE_INCLUDE_DIRECTORIES "${_pillion_include}")

add_library(pillion::static STATIC IMPORTED)
set_target_properties(pillion::static PROPERTIES
  IMPORTED_LOCATION "${_pillion_lib}/libpillion.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_pillion_include}"
  INTERFACE_LINK_LIBRARIES "pthread;dl")

unset(_pillion_lib)
unset(_pillion_include)
