/* The whole of params.bin, for --embed-params. It starts on a page, as when it is mapped. */
__asm__(".pushsection .rodata.packager_params, \"a\"\n"
        ".balign 4096\n"
        ".globl packager_embedded_params\n"
        ".hidden packager_embedded_params\n"
        "packager_embedded_params:\n"
        ".incbin \"params.bin\"\n"
        ".popsection");
