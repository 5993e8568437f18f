package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
)

// The layout of a bbolt file, as far as checkPages needs it.
const (
	pageHeader   = 16 // id, flags, count, overflow
	elementSize  = 16
	bucketHeader = 16 // root page, sequence
	metaSummed   = 56 // the bytes of a meta record before its checksum

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketEntry  = 0x01
)

// checkPages makes sure that bbolt can walk the file without harm.
//
// bbolt trusts every offset that it reads. A wrong one faults in a goroutine
// where nothing can recover, and a cycle exhausts the stack; either would keep
// the plugin from ever starting. And with one meta page damaged, bbolt silently
// goes back one commit, which forgets an address that is in use.
func checkPages(path string) (err error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	// Here, unlike in bbolt, an offset that leads astray fails a bounds check.
	defer func() {
		if recover() != nil {
			err = damaged(errors.New("it is cut short, or one of its pages is garbled"))
		}
	}()
	w := pageWalk{file: file[:len(file):len(file)], seen: map[uint64]bool{}}
	if err := w.run(); err != nil {
		return damaged(err)
	}
	return nil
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

func (w *pageWalk) run() error {
	w.pageSize = u32(w.file[pageHeader+8:])
	var newest []byte
	for id := range uint64(2) {
		meta := span(w.file, id*w.pageSize+pageHeader, metaSummed+8)
		h := fnv.New64a()
		_, _ = h.Write(meta[:metaSummed])
		if h.Sum64() != u64(meta[metaSummed:]) {
			return fmt.Errorf("meta page %d fails its checksum", id)
		}
		if newest == nil || u64(meta[48:]) > u64(newest[48:]) {
			newest = meta
		}
	}
	root, freelist, pages := u64(newest[16:]), u64(newest[32:]), u64(newest[40:])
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
	if u16(page[8:]) != leafPage {
		return errors.New("a page is of no known type")
	}
	for i := range u16(page[10:]) {
		element := page[pageHeader+i*elementSize:]
		value := span(element, u32(element[4:])+u32(element[8:]), u32(element[12:]))
		var err error
		switch {
		case u32(element)&bucketEntry == 0:
		case u64(value) == 0: // A small bucket holds its one page inline.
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
