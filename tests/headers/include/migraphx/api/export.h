/* migraphx.h includes this file, which MIGraphX's build generates and Debian leaves out. */
#define MIGRAPHX_C_EXPORT
