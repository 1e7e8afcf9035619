#include "kernels.h"

#define EACH_KERNEL(DO)                                                                                                \
    DO(claim_slots)                                                                                                    \
    DO(count_below)                                                                                                    \
    DO(cut)                                                                                                            \
    DO(draw)                                                                                                           \
    DO(fill_rows)                                                                                                      \
    DO(find_cells)                                                                                                     \
    DO(follow_links)                                                                                                   \
    DO(gather)                                                                                                         \
    DO(index_elements)                                                                                                 \
    DO(interleave)                                                                                                     \
    DO(join_arrays)                                                                                                    \
    DO(join_pairs)                                                                                                     \
    DO(number_segments)                                                                                                \
    DO(pad)                                                                                                            \
    DO(philox)                                                                                                         \
    DO(pop_heap)                                                                                                       \
    DO(push_heap)                                                                                                      \
    DO(read_cells)                                                                                                     \
    DO(read_headers)                                                                                                   \
    DO(read_ranges)                                                                                                    \
    DO(read_steps)                                                                                                     \
    DO(read_values)                                                                                                    \
    DO(split_frames)                                                                                                   \
    DO(sum_at)                                                                                                         \
    DO(write_cells)                                                                                                    \
    DO(write_rows)                                                                                                     \
    /* end */

#define DECLARE(name) PyObject *name##_kernel(PyObject *, PyObject *const *, Py_ssize_t);
#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name##_kernel, METH_FASTCALL, NULL},

EACH_KERNEL(DECLARE)

static PyMethodDef methods[] = {EACH_KERNEL(METHOD){0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "batchfeed.kernels._compiled", .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void)
{
    prepare_crc32c();
    PyObject *module = PyModule_Create(&definition);
    PyObject *checksum = module ? PyLong_FromUnsignedLong(SOURCES_CHECKSUM) : NULL;
    if (!checksum || PyModule_AddObjectRef(module, "CHECKSUM", checksum) < 0)
        Py_CLEAR(module);
    Py_XDECREF(checksum);
    return module;
}
