package store

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"slices"
)

// The layout of a bbolt file, as far as checkPages and mirrorMeta need it.
const (
	pageHeader   = 16 // id, flags, count, overflow
	elementSize  = 16
	bucketHeader = 16 // root page, sequence
	metaSummed   = 56 // the bytes of a meta record before its checksum
	metaSize     = metaSummed + 8

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketEntry  = 0x01
)

// checkPages makes sure that bbolt can walk the file without harm, and reports whether both
// of its meta pages are sound.
//
// bbolt trusts every offset that it reads. A wrong one faults in a goroutine
// where nothing can recover, and a cycle exhausts the stack; either would keep
// the plugin from ever starting.
func checkPages(path string) (bothMetas bool, err error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return false, err
	}
	// Here, unlike in bbolt, an offset that leads astray fails a bounds check.
	defer func() {
		if recover() != nil {
			err = damaged(errors.New("it is cut short, or one of its pages is garbled"))
		}
	}()
	w := pageWalk{file: file[:len(file):len(file)], seen: map[uint64]bool{}}
	metas := w.metas()
	if err := w.run(metas); err != nil {
		return false, damaged(err)
	}
	return len(metas) == 2, nil
}

type pageWalk struct {
	file     []byte
	pageSize uint64
	seen     map[uint64]bool
}

func u16(b []byte) uint64 { return uint64(binary.NativeEndian.Uint16(b)) }
func u32(b []byte) uint64 { return uint64(binary.NativeEndian.Uint32(b)) }
func u64(b []byte) uint64 { return binary.NativeEndian.Uint64(b) }

// span is b[from:from+size] with no capacity beyond it.
func span(b []byte, from, size uint64) []byte {
	return b[from : from+size : from+size]
}

// metas returns the sound meta records, and takes the size of a page from them.
func (w *pageWalk) metas() (sound [][]byte) {
	w.pageSize = uint64(os.Getpagesize())
	for id := range uint64(2) {
		meta := span(w.file, id*w.pageSize+pageHeader, metaSize)
		h := fnv.New64a()
		_, _ = h.Write(meta[:metaSummed])
		if h.Sum64() == u64(meta[metaSummed:]) {
			sound = append(sound, meta)
			w.pageSize = u32(meta[8:])
		}
	}
	return sound
}

func (w *pageWalk) run(metas [][]byte) error {
	if len(metas) == 0 {
		return errors.New("both of its meta pages fail their checksums")
	}
	newest := slices.MaxFunc(metas, func(a, b []byte) int { return cmp.Compare(u64(a[48:]), u64(b[48:])) })
	root := u64(newest[16:])
	freelist := u64(newest[32:])
	pages := u64(newest[40:])
	w.file = span(w.file, 0, pages*w.pageSize)
	return errors.Join(w.tree(root), w.freelist(freelist, pages))
}

func (w *pageWalk) page(id uint64) ([]byte, error) {
	header := span(w.file, id*w.pageSize, pageHeader)
	if u64(header) != id || w.seen[id] {
		return nil, fmt.Errorf("page %d is out of place", id)
	}
	w.seen[id] = true
	return span(w.file, id*w.pageSize, (1+u32(header[12:]))*w.pageSize), nil
}

func (w *pageWalk) tree(id uint64) error {
	page, err := w.page(id)
	if err != nil {
		return err
	}
	if u16(page[8:]) != branchPage || u16(page[10:]) == 0 {
		return w.leaf(page)
	}
	for i := range u16(page[10:]) {
		element := page[pageHeader+i*elementSize:]
		_ = span(element, u32(element), u32(element[4:]))
		if err := w.tree(u64(element[8:])); err != nil {
			return err
		}
	}
	return nil
}

func (w *pageWalk) leaf(page []byte) error {
	if header := span(page, 0, pageHeader); u16(header[8:]) != leafPage {
		return errors.New("a page is of no known type")
	}
	for i := range u16(page[10:]) {
		element := page[pageHeader+i*elementSize:]
		value := span(element, u32(element[4:])+u32(element[8:]), u32(element[12:]))
		var err error
		switch {
		case u32(element)&bucketEntry == 0:
		case u64(span(value, 0, bucketHeader)) == 0: // A small bucket holds its one page inline.
			err = w.leaf(value[bucketHeader:])
		default:
			err = w.tree(u64(value))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *pageWalk) freelist(id, pages uint64) error {
	page, err := w.page(id)
	if err != nil {
		return err
	}
	count, ids := u16(page[10:]), page[pageHeader:]
	if count == 0xffff { // The real count comes first.
		count, ids = u64(ids), ids[8:]
	}
	sound := u16(page[8:]) == freelistPage
	for i := range count {
		free := u64(ids[i*8:])
		sound = sound && free >= 2 && free < pages
	}
	if !sound {
		return errors.New("the list of free pages is garbled")
	}
	return nil
}

// mirrorMeta copies the meta record of a commit over the other one. The two take turns, and if
// the newer is damaged bbolt silently goes back a commit, which would forget an address in use.
// The copy needs no sync, since all that it refers to is on disk.
func mirrorMeta(f *os.File, pageSize, txid int) error {
	meta := make([]byte, metaSize)
	if _, err := f.ReadAt(meta, int64(txid%2*pageSize+pageHeader)); err != nil {
		return err
	}
	_, err := f.WriteAt(meta, int64((txid+1)%2*pageSize+pageHeader))
	return err
}
